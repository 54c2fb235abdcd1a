"""Finds a model on disk, or downloads it from the Hugging Face hub, file by file."""

import re
from pathlib import Path

from .._errors import RefusedError
from .folder import read_json, reading_settings, states_decoder

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.(gguf|onnx)))?")
_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_DECODER_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"]
_ENCODER_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
ONNX_FILES = ["onnx/model.onnx", "model.onnx"]


def _fetch(repository: str, name: str) -> Path | None:
    """None if the hub says that there is no such file. Any other failure is an error."""
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # A broken connection raises the kinds of the hub's HTTP library.
        if isinstance(error, hub.errors.EntryNotFoundError):
            answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            is_known_absent = hub.try_to_load_from_cache(repository, name) is not None
            if is_known_absent or (answer is not None and answer.status_code in (403, 404)):
                return None
        raise RefusedError(
            f"{repository}: is not on this disk, and its {name} cannot be downloaded: {error}"
        ) from None


def _fetch_first(repository: str, *names: str) -> Path:
    for name in names:
        if path := _fetch(repository, name):
            return path
    raise RefusedError(
        f"{repository}: is not on this disk, and the hub gives no {' or '.join(names)} for it; "
        "check the name, or give a single file as OWNER/NAME/FILE.gguf or OWNER/NAME/FILE.onnx"
    )


def _fetch_gguf(repository: str, name: str) -> Path:
    first = _fetch_first(repository, name)
    if match := _PART.fullmatch(name):
        for part in range(2, int(match[2]) + 1):
            _fetch_first(repository, f"{match[1]}-{part:05}-of-{match[2]}.gguf")
    return first


def _download(repository: str, file: str | None) -> Path:
    if file and file.endswith(".gguf"):
        return _fetch_gguf(repository, file)
    folder = _fetch_first(repository, "config.json").parent
    _fetch_first(repository, "tokenizer.json")
    is_decoder = states_decoder(folder)
    for name in ["tokenizer_config.json", *(_DECODER_FILES if is_decoder else _ENCODER_FILES)]:
        _fetch(repository, name)
    if is_decoder and not file:
        weights = _fetch_first(repository, "model.safetensors", "model.safetensors.index.json")
        if weights.suffix == ".json":
            for shard in sorted(set(read_json(weights, {}).get("weight_map", {}).values())):
                _fetch_first(repository, shard)
        return folder
    for module in read_json(folder / "modules.json", []):
        if module.get("type", "").endswith(".Pooling"):
            _fetch_first(repository, f"{module['path']}/config.json")
    model = _fetch_first(repository, *([file] if file else ONNX_FILES))
    for ending in "_data", ".data":
        _fetch(repository, model.relative_to(folder).as_posix() + ending)
    return model


def is_hub_name(model: str) -> bool:
    """A name whose first part is a folder here is a mistyped path, and so is FOLDER/FILE.gguf."""
    if model.count("/") == 1 and model.endswith((".gguf", ".onnx", ".plan")):
        return False
    return bool(_NAME.fullmatch(model)) and not Path(model.partition("/")[0]).exists()


def find_model(model: str) -> Path:
    match = _NAME.fullmatch(model)
    if match and is_hub_name(model):
        with reading_settings(Path(model)):
            return _download(match["repository"], match["file"])
    if not Path(model).exists():
        raise RefusedError(f"{model}: there is no such file or folder")
    return Path(model)
