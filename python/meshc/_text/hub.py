"""Finds a model on disk, or downloads it from the Hugging Face hub, file by file."""

import re
from pathlib import Path

from .._errors import RefusedError
from . import may_be_hub_name
from .folder import read_json, reading_settings, states_decoder

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.(gguf|onnx)))?")
_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_DECODER_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"]
_ENCODER_FILES = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
ONNX_FILES = ["onnx/model.onnx", "model.onnx"]


class _Repository:
    """All files come from the commit of the first, and so lie in one folder."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._commit: str | None = None

    def fetch(self, file: str) -> Path | None:
        """None if the hub says that there is no such file. Any other failure is an error."""
        import huggingface_hub as hub

        try:
            path = Path(hub.hf_hub_download(self._name, file, revision=self._commit))
        except Exception as error:  # A broken connection raises its HTTP library's kinds.
            if isinstance(error, hub.errors.EntryNotFoundError):
                said = getattr(error, "response", None) or getattr(
                    error.__cause__, "response", None
                )
                noted = hub.try_to_load_from_cache(self._name, file, revision=self._commit)
                if noted is not None or (said is not None and said.status_code in (403, 404)):
                    return None
            raise RefusedError(
                f"{self._name}: is not on this disk, and its {file} cannot be downloaded: {error}"
            ) from None
        commit = path.parents[len(Path(file).parts) - 1].name
        if self._commit not in (None, commit):
            raise RefusedError(f"{self._name}: the hub gave {file} of another commit; try again")
        self._commit = commit
        return path

    def fetch_first(self, *files: str) -> Path:
        for file in files:
            if path := self.fetch(file):
                return path
        raise RefusedError(
            f"{self._name}: is not on this disk, and the hub gives no {' or '.join(files)} for it; "
            "check the name, or give a single file as OWNER/NAME/FILE.gguf or OWNER/NAME/FILE.onnx"
        )


def _fetch_gguf(repository: _Repository, name: str) -> Path:
    first = repository.fetch_first(name)
    if match := _PART.fullmatch(name):
        for part in range(2, int(match[2]) + 1):
            repository.fetch_first(f"{match[1]}-{part:05}-of-{match[2]}.gguf")
    return first


def _download(repository: _Repository, file: str | None) -> Path:
    if file and file.endswith(".gguf"):
        return _fetch_gguf(repository, file)
    folder = repository.fetch_first("config.json").parent
    repository.fetch_first("tokenizer.json")
    is_decoder = states_decoder(folder)
    for name in ["tokenizer_config.json", *(_DECODER_FILES if is_decoder else _ENCODER_FILES)]:
        repository.fetch(name)
    if is_decoder and not file:
        weights = repository.fetch_first("model.safetensors", "model.safetensors.index.json")
        if weights.suffix == ".json":
            for shard in sorted(set(read_json(weights, {}).get("weight_map", {}).values())):
                repository.fetch_first(shard)
        return folder
    for module in read_json(folder / "modules.json", []):
        if module.get("type", "").endswith(".Pooling"):
            repository.fetch_first(f"{module['path']}/config.json")
    model = repository.fetch_first(*([file] if file else ONNX_FILES))
    for ending in "_data", ".data":
        repository.fetch(model.relative_to(folder).as_posix() + ending)
    return model


def is_hub_name(model: str) -> bool:
    """FOLDER/FILE.gguf is a path, even if there is no such folder."""
    if model.count("/") == 1 and model.endswith((".gguf", ".onnx", ".plan")):
        return False
    return bool(_NAME.fullmatch(model)) and may_be_hub_name(model)


def find_model(model: str) -> Path:
    match = _NAME.fullmatch(model)
    if match and is_hub_name(model):
        with reading_settings(Path(model)):
            return _download(_Repository(match["repository"]), match["file"])
    if not Path(model).exists():
        raise RefusedError(f"{model}: there is no such file or folder")
    return Path(model)
