"""Reads a file of texts: one on each line, or JSON lines if its name says so."""

import json
from collections.abc import Iterator
from pathlib import Path

from .._errors import RefusedError

MAX_LINE = 1 << 22  # Characters.


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line's place, for messages, and its text."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line.removesuffix("\n")) > MAX_LINE:
                raise RefusedError(f"{path}:{number}: a line may have {MAX_LINE} characters")
            yield f"{path}:{number}", line


def _json_text(place: str, line: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise RefusedError(
            f"{place}: is not JSON: {cause}; each line must be JSON by itself"
        ) from None
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise RefusedError(f'{place}: expected a string, or an object whose "text" is one')
    return text


def read_texts(path: Path) -> Iterator[str]:
    """A blank line is an empty text, except at the file's end and in JSON lines."""
    is_json, blanks = path.suffix.lower() in (".jsonl", ".ndjson", ".json"), 0
    try:
        for place, line in _lines(path):
            if not line.strip():
                blanks += not is_json
                continue
            text = _json_text(place, line) if is_json else line.strip()
            try:
                if b"\0" in text.encode() and not is_json:
                    raise RefusedError(f"{place}: holds a NUL character, so this is no text")
            except UnicodeEncodeError:
                raise RefusedError(f"{place}: is not UTF-8; save the file as that") from None
            yield from [""] * blanks + [text]
            blanks = 0
    except UnicodeDecodeError as error:
        raise RefusedError(f"{path}: is not whole {error.encoding}: {error.reason}") from None
