"""An ONNX encoder with its tokenizer: texts in, one vector for each out."""

import argparse
import concurrent.futures
import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from .._errors import NoticeWarning, RefusedError, RunError, UsageError
from .._pool import WorkerPool
from .._session import InferenceSession
from .folder import folder_of, is_gguf, read_json, read_tokenizer, reading_settings, require_unicode
from .hub import ONNX_FILES
from .pooling import POOLINGS, Vectors, read_recipe

BATCH_TOKENS = 1024
"""With their padding. More would gain no speed, and leave the cache."""
_LENGTH_STEP = 2  # Padding to a multiple of it halves the shapes that have to be lowered.
_IN_FLIGHT = 4
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_SENTENCE = "sentence_embedding"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pooling", choices=POOLINGS)
    parser.add_argument("--normalize", choices=["on", "off"])
    parser.add_argument("--max-length", type=int)


def onnx_file(model: Path) -> Path:
    if is_gguf(model):
        raise RefusedError(f"{model}: is a GGUF file; an encoder must be in ONNX")
    if not model.is_dir():
        return model
    for name in ONNX_FILES:
        if (model / name).exists():
            return model / name
    raise RefusedError(f"{model}: has no {' or '.join(ONNX_FILES)}; an encoder must be in ONNX")


class Encoder:
    def __init__(self, model: Path, options: argparse.Namespace, for_ranks: list[str]) -> None:
        self.file = onnx_file(model)
        folder = folder_of(self.file)
        self.tokenizer = read_tokenizer(folder)
        with reading_settings(folder):
            recipe = read_recipe(folder)
        is_longer = (options.max_length or 0) > (recipe.max_length or math.inf)
        self.recipe = recipe = dataclasses.replace(
            recipe,
            modes=(options.pooling,) if options.pooling else recipe.modes,
            normalises=options.normalize == "on" if options.normalize else recipe.normalises,
            max_length=options.max_length or recipe.max_length,
        )
        if recipe.max_length is None:
            raise UsageError(f"{folder}: states no longest input; give --max-length")
        self.max_length = recipe.max_length
        if self.max_length <= self.tokenizer.num_special_tokens_to_add(False):
            raise UsageError(f"--max-length {self.max_length} leaves no room for a text")
        self._padding = read_json(folder / "config.json", {}).get("pad_token_id") or 0
        self.session = InferenceSession(self.file, options=for_ranks)
        self._threads = concurrent.futures.ThreadPoolExecutor(_IN_FLIGHT)
        try:
            self._read_signature(is_pooling_given=options.pooling is not None)
            if is_longer:
                self._try_longest()
        except BaseException:
            self.close()
            raise

    def _read_signature(self, *, is_pooling_given: bool) -> None:
        self._inputs = [port.name for port in self.session.get_inputs()]
        if not set(_INPUTS[:2]) <= set(self._inputs) <= set(_INPUTS):
            raise RefusedError(
                f"{self.file}: an encoder of text takes {_INPUTS[0]} and {_INPUTS[1]}, and perhaps "
                f"{' and '.join(_INPUTS[2:])}; this takes {', '.join(self._inputs)}"
            )
        outputs = [port.name for port in self.session.get_outputs()]
        self._output = _SENTENCE if _SENTENCE in outputs and not is_pooling_given else outputs[0]
        if self._output == _SENTENCE:
            return
        if self.recipe.other_modules:
            raise RefusedError(
                f"{self.file}: lacks the folder's {' and '.join(self.recipe.other_modules)} "
                f"module; export the whole model, with an output {_SENTENCE}"
            )
        if not self.recipe.modes:
            self.recipe = dataclasses.replace(self.recipe, modes=("mean",))
            text = "the model's folder states no pooling, so the mean is taken; see --pooling"
            warnings.warn(text, NoticeWarning, stacklevel=1)

    def _try_longest(self) -> None:
        try:
            self._run([[self._padding]], self.max_length)
        except (RefusedError, RunError) as error:
            raise UsageError(f"--max-length {self.max_length} is too long: {error}") from None

    def tokenize(self, texts: Sequence[str]) -> list[tuple[list[int], bool]]:
        """Each text's ids, and whether it was truncated."""
        texts = [self.recipe.prefix + require_unicode(text) for text in texts]
        if self.recipe.lowers_case:
            texts = [text.lower() for text in texts]
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(False)
        rows = []
        for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            is_long = len(encoding) > room
            encoding.truncate(room)
            rows.append((self.tokenizer.post_process(encoding).ids or [self._padding], is_long))
        return rows

    def _batches(self, rows: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], int]]:
        """Indices of rows of like length, the longest first, and the length with padding."""
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        while order:
            length = len(rows[order[0]])
            length = min(length + -length % _LENGTH_STEP, self.max_length)
            most = max(BATCH_TOKENS // length, 1)
            chosen = [i for i in order[:most] if 2 * len(rows[i]) + 16 >= length]
            order = order[len(chosen) :]
            yield chosen, length

    def _run(self, rows: Sequence[Sequence[int]], length: int) -> Vectors:
        ids = np.full((len(rows), length), self._padding, np.int64)
        mask = np.zeros_like(ids)
        for i, row in enumerate(rows):
            ids[i, : len(row)], mask[i, : len(row)] = row, 1
        arrays = [ids, mask, np.zeros_like(ids), np.indices(ids.shape)[1]]
        feed = {name: arrays[_INPUTS.index(name)] for name in self._inputs}
        result = np.asarray(self.session.run([self._output], feed)[0], np.float32)
        if self._output == _SENTENCE:
            return result
        if result.ndim != 3 or result.shape[:2] != ids.shape:
            raise RefusedError(f"the model's output {self._output} has no vector for each token")
        poolings = [POOLINGS[mode] for mode in self.recipe.modes]
        texts = (tokens[: len(row)] for tokens, row in zip(result, rows, strict=True))
        return np.array([np.concatenate([pool(t) for pool in poolings]) for t in texts], np.float32)

    def embed(self, rows: Sequence[Sequence[int]]) -> Vectors:
        """For at least one row of ids."""
        batches = list(self._batches(rows))
        results = self._threads.map(lambda b: self._run([rows[i] for i in b[0]], b[1]), batches)
        order = np.argsort(np.concatenate([indices for indices, _ in batches]))
        vectors: Vectors = np.concatenate(list(results))[order]
        if self.recipe.normalises:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def measure_width(self) -> int:
        """By a first batch. It is a full one, since the ranks choose their split for it."""
        ((ids, _),) = self.tokenize(["a " * 126])
        return int(self.embed([ids] * max(BATCH_TOKENS // len(ids), 1)).shape[1])

    def keeps_rows_apart(self) -> bool:
        """By a trial. A model that quantises its activations over a whole batch does not."""
        texts = ["a a a a a a a a", "Quick! 17 zebras vex my (jolly) big dwarf?"]
        plain, varied = (ids for ids, _ in self.tokenize(texts))
        length = max(len(plain), len(varied))
        first, second = (self._run([plain, other], length)[0] for other in (plain, varied))
        return bool(np.array_equal(first, second))

    @property
    def pool(self) -> WorkerPool:
        return cast(WorkerPool, self.session._ranks)

    @property
    def is_up(self) -> bool:
        return self.pool.is_up()

    def close(self) -> None:
        self.session.close()
        self._threads.shutdown()  # The batches that still wait fail at once.
