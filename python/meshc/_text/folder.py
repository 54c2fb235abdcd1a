"""What a model's folder or GGUF file says beside its weights."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .._errors import RefusedError
from .._library import PROGRAM


def folder_of(model: Path) -> Path:
    """Published folders keep their ONNX files in a subfolder."""
    if model.is_dir():
        return model
    folder = model.absolute().parent
    is_inner = folder.name == "onnx" and not (folder / "tokenizer.json").exists()
    return folder.parent if is_inner else folder


def lies_in_folder(model: Path, path: Path) -> bool:
    """The files of a download are links that lead out of its folder."""
    folder = folder_of(model).resolve()
    return any(place.is_relative_to(folder) for place in (path.resolve(), path.parent.resolve()))


def read_json(path: Path, default: Any) -> Any:
    """`default` if the file is not there. Otherwise the result has its type."""
    if not path.exists():
        return default
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"{path}: is not JSON: {error}") from None
    if not isinstance(found, type(default)):
        raise RefusedError(f"{path}: must hold a JSON {type(default).__name__}")
    return found


@contextlib.contextmanager
def reading_settings(model: Path) -> Iterator[None]:
    """For files that are JSON, but not laid out as their readers expect."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, UnicodeError) as error:
        raise RefusedError(
            f"{model}: a file of its settings is malformed ({type(error).__name__}: {error})"
        ) from None


def read_tokenizer(folder: Path) -> Tokenizer:
    """Without the padding and truncation that the file may ask for."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise RefusedError(f"{path}: is missing; text needs the model's tokenizer there")
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The library raises no narrower kind.
        raise RefusedError(f"{path}: is no tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def is_gguf(model: Path) -> bool:
    if not model.is_file():
        return False
    with model.open("rb") as file:
        return file.read(4) == b"GGUF"


def gguf_metadata(model: Path) -> dict[str, Any]:
    command = [PROGRAM, b"metadata", b"--", os.fsencode(model)]
    result = subprocess.run(command, capture_output=True, check=False)
    if result.returncode:
        said = result.stderr.decode(errors="replace")
        raise RefusedError(said.removeprefix("meshc: error: ").strip())
    return dict(json.loads(result.stdout))


def states_decoder(folder: Path) -> bool:
    architectures = read_json(folder / "config.json", {}).get("architectures") or []
    causal = any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
    return causal or (folder / "genai_config.json").exists()


def require_unicode(text: str) -> str:
    """JSON's escapes and a command's arguments can both hold what is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RefusedError(
            f"character {error.start + 1} of a text is not valid Unicode; is it UTF-8?"
        ) from None
    return text
