"""meshc embed: a vector for each line of a file."""

import argparse
import concurrent.futures
import contextlib
import hashlib
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .._errors import RefusedError, RunError, UsageError
from . import encoder
from .encoder import Encoder
from .folder import lies_in_folder
from .hub import find_model
from .texts import read_texts
from .vector_file import WINDOW, VectorFile

_TOKENIZED_AT_ONCE = 1 << 22  # Characters. The tokenizer needs a hundred bytes for each.


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("texts", type=Path)
    parser.add_argument("-o", type=Path)
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--restart", action="store_true")
    encoder.add_options(parser)


def _survey(path: Path) -> tuple[int, bytes]:
    """The count and digest of all texts. So a bad line is found before any work is done."""
    if path.exists() and not path.is_file():
        raise RefusedError(f"{path}: must be a regular file, since it is read twice")
    count, digest = 0, hashlib.sha256()
    for text in read_texts(path):
        digest.update(text.encode() + b"\xff")
        count += 1
    if not count:
        raise RefusedError(f"{path}: holds no text")
    return count, digest.digest()


def _job_digest(model: Encoder, texts: bytes, for_ranks: list[str]) -> bytes:
    recipe = model.recipe
    arithmetic = [word for word in for_ranks if word.startswith(("--quantize", "--activations"))]
    settings = [recipe.modes, recipe.normalises, recipe.prefix, recipe.lowers_case]
    digest = hashlib.sha256(texts + repr([*settings, model.max_length, arithmetic]).encode())
    digest.update(repr(sorted(model.tokenizer.get_vocab().items())).encode())
    for path in sorted(model.file.parent.iterdir()):
        if path.name in (model.file.name, f"{model.file.name}_data", f"{model.file.name}.data"):
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    return digest.digest()


def _tokenize_window(model: Encoder, texts: Iterator[str]) -> list[tuple[list[int], bool]]:
    rows: list[tuple[list[int], bool]] = []
    some: list[str] = []
    length = 0
    for text in itertools.islice(texts, WINDOW):
        some.append(text)
        if (length := length + len(text)) > _TOKENIZED_AT_ONCE:
            rows, some, length = rows + model.tokenize(some), [], 0
    return rows + model.tokenize(some)


def _embed_all(model: Encoder, path: Path, count: int, output: VectorFile) -> tuple[int, int]:
    """Gives how many texts were truncated, and how many had their vectors already."""
    texts, truncated, kept = read_texts(path), 0, 0
    with concurrent.futures.ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(_tokenize_window, model, texts)
        for window, first in enumerate(range(0, count, WINDOW)):
            rows, ahead = ahead.result(), reader.submit(_tokenize_window, model, texts)
            if len(rows) != min(WINDOW, count - first):
                raise RunError(f"{path}: has changed while it was read")
            truncated += sum(is_long for _, is_long in rows)
            if output.has(window):
                kept += len(rows)
            else:
                output.put(window, model.embed([ids for ids, _ in rows]))
            if sys.stderr.isatty():
                print(f"{first + len(rows)} of {count} texts\033[K", end="\r", file=sys.stderr)
    return truncated, kept


def _is_part_of(model: Path, path: Path) -> bool:
    """Any file in the model's folder may be one that it needs, but for earlier vectors."""
    if not path.is_file():
        return False
    if not lies_in_folder(model, path):
        return path.samefile(model)
    with path.open("rb") as file:
        return not np.lib.format.MAGIC_PREFIX.startswith(file.read(len(np.lib.format.MAGIC_PREFIX)))


def run(options: argparse.Namespace, for_ranks: list[str]) -> None:
    if not options.o:
        raise UsageError("missing -o FILE.npy, for the vectors")
    count, digest = _survey(options.texts)
    found = find_model(options.model)
    # The program has checked the files that the command line names.
    if _is_part_of(encoder.onnx_file(found), options.o):
        raise UsageError(
            f"-o {options.o} would overwrite the model or a file in its folder; name another file"
        )
    with (
        contextlib.closing(VectorFile(options.o)) as output,
        contextlib.closing(Encoder(found, options, for_ranks)) as model,
    ):
        start = time.perf_counter()
        width = model.measure_width()
        output.begin(_job_digest(model, digest, for_ranks), count, width, restart=options.restart)
        truncated, kept = _embed_all(model, options.texts, count, output)
        output.finish()
        seconds = time.perf_counter() - start
    print(f"{options.o}: {count} vectors of {width} in {seconds:.1f} s", end="")
    print(f", {kept} of them from before" * bool(kept), end="")
    print(f"; {truncated} of the texts truncated to {model.max_length} tokens")
