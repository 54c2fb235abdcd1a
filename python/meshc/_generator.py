"""A language model that continues many prompts of token ids at once."""

import collections
import contextlib
import ctypes
import dataclasses
import operator
import os
import secrets
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import NoticeWarning, RanksLostError, UsageError
from ._options import RunOptions, wants_notices
from ._pool import TICK_MS, WorkerPool, refuse_nested_ranks
from ._words import command_words

Prompt = Iterable[SupportsIndex]
FinishReason = Literal["end", "length", "cancelled"]

_Self = TypeVar("_Self", bound="Generator")
_FINISH_REASONS: tuple[FinishReason | None, ...] = (None, "end", "length")
_WHOLE_SETTINGS = {"max_tokens", "top_k", "seed", "logprobs", "ignore_end_tokens"}
_PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_REAL_SETTINGS = {"temperature", "top_p", "min_p", *_PENALTIES}


class Token(int):
    """A token's id. Log-probabilities are the model's own, before penalties and temperature."""

    logprob: float | None = None
    """None unless `logprobs` was given."""
    alternatives: Sequence[tuple[int, float]] = ()
    """The likeliest ids at this place, with their log-probabilities, the likeliest first."""


@dataclasses.dataclass(frozen=True)
class Counters:
    """What the ranks hold now, and what they have done since they started."""

    pages: int
    pages_in_use: int
    pages_cached: int
    """No sequence uses them. They hold prefixes until their room is needed."""
    running: int
    waiting: int
    steps: int
    computed_tokens: int
    cached_tokens: int
    """Tokens of prompts that did not have to be computed."""
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    """Of the drafted ones."""
    preemptions: int
    """How often a sequence gave up its pages, to be computed again."""
    loading_ms: int
    """Spent on lowering and loading the programs of steps."""
    is_warm: int
    """1 once all of those are loaded, for the settings that sequences have had so far."""


def _integers(name: str, values: Iterable[SupportsIndex]) -> NDArray[np.int64]:
    try:
        if isinstance(values, str | bytes):
            raise TypeError("got text")
        return np.array([operator.index(value) for value in values], np.int64)
    except (TypeError, OverflowError) as error:
        raise UsageError(f"{name} must be whole numbers of 64 bits: {error}") from None


def _reals(name: str, values: Iterable[float]) -> NDArray[np.float64]:
    try:
        return np.array([value + 0.0 for value in values], np.float64)
    except (TypeError, OverflowError) as error:
        raise UsageError(f"{name} must be a number: {error}") from None


def _request(
    prompt: Prompt,
    *,
    end_tokens: Prompt = (),
    logit_bias: Mapping[int, float] | None = None,
    encoder_inputs: Mapping[str, ArrayLike] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The ranks check the values."""
    feed: dict[str, Any] = {
        "ids": _integers("a prompt", prompt),
        "end_tokens": _integers("end_tokens", end_tokens),
        "biased_tokens": _integers("the keys of logit_bias", logit_bias or {}),
        "logit_bias": _reals("each logit_bias", (logit_bias or {}).values()),
    }
    if not isinstance(encoder_inputs, Mapping | None):
        raise UsageError('encoder_inputs must map names to arrays, as in {"input_ids": [37, 1]}')
    feed |= {f"encoder.{name}": value for name, value in (encoder_inputs or {}).items()}
    if settings.get("seed") is None:
        settings["seed"] = secrets.randbits(63)
    for name, value in settings.items():
        if name not in _WHOLE_SETTINGS | _REAL_SETTINGS:
            raise UsageError(f"{name!r} is no setting of a sequence")
        convert = _integers if name in _WHOLE_SETTINGS else _reals
        if value is not None:
            feed[name] = convert(name, [value])
    return feed


class Stream(Iterator[Token]):
    """The new tokens of one sequence, an end token included. One thread at a time may read it.

    The ranks do not wait for the reader. Closing or dropping the stream cancels the sequence.
    """

    finish_reason: FinishReason | None = None
    """Set when the last token is handed out, or the stream is closed before that."""
    cached_tokens = 0
    """From the first token on: how many of the prompt's tokens did not have to be computed."""

    def __init__(self, owner: "Generator", pool: WorkerPool, feed: dict[str, NDArray[Any]]) -> None:
        self._owner, self._pool = owner, pool
        self._request = pool.submit(feed)
        self._cancel = weakref.finalize(self, pool.cancel, self._request)
        self._cancel.atexit = False
        self._n_alternatives = int(feed["logprobs"][0]) if "logprobs" in feed else None
        self._records: collections.deque[tuple[Any, ...]] = collections.deque()

    def _await_admission(self) -> None:
        self._fill(0, None)
        # As StreamedToken in driver/generate/serve.c.
        self._record = struct.Struct("=iiiif" + "if" * (self._n_alternatives or 0))
        self._buffer = ctypes.create_string_buffer(64 * self._record.size)

    def _fill(self, size: int, timeout: float | None) -> bool:
        """False after the timeout. With a size of 0, only waits for the first reply."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.finish_reason is None:
            left = TICK_MS if deadline is None else (deadline - time.monotonic()) * 1e3
            buffer = self._buffer if size else None
            try:
                n = self._pool.read(self._request, buffer, int(max(0, min(left, TICK_MS))))
            except RanksLostError as error:
                if self._owner._is_closed:
                    raise UsageError("the generator is closed") from None
                raise RanksLostError("\n".join([str(error), *self._pool.new_notices()])) from None
            if n is not None and not size:
                break
            if n:
                self._records.extend(self._record.iter_unpack(self._buffer[:n]))  # type: ignore[arg-type]
                break
            if left <= 0:
                return False
        return True

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until next() would not, and says whether that came within `timeout` seconds."""
        return bool(self._records) or self._fill(len(self._buffer), timeout)

    def _await_end(self, timeout: float) -> None:
        """Tokens gather meanwhile, and wake no Python code."""
        self._pool.await_end(self._request, int(timeout * 1e3))

    def __next__(self) -> Token:
        self.wait()
        if self.finish_reason is not None:
            raise StopIteration
        finish, self.cached_tokens, n, chosen, logprob, *others = self._records.popleft()
        token = Token(chosen)
        if self._n_alternatives is not None:
            token.logprob = logprob
            token.alternatives = list(zip(others[: 2 * n : 2], others[1 : 2 * n : 2], strict=True))
        if finish:
            self.finish_reason = _FINISH_REASONS[finish]
            self._cancel.detach()
        return token

    def close(self) -> None:
        """Cancels the sequence, and frees its pages. Any thread may call it; a reader stops."""
        self.finish_reason = self.finish_reason or "cancelled"
        self._cancel()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Generator:
    """A decoder that is kept ready on ranks of its own. Any thread may use it.

    Sequences run together, whichever thread they come from. If the ranks die, each open stream
    raises RanksLostError, and the next request starts them again.

    Args:
        model: A GGUF file, a Hugging Face folder, an ONNX decoder, or a plan of one.
        ranks, threads, split, mesh, quantize, activations: As for InferenceSession.
        encoder: The ONNX file of the decoder's encoder. Each prompt then has `encoder_inputs`.
        draft: A smaller model with the same tokens, or "lookup", for speculative decoding.
        options: Further words of meshc's command line, such as ["--memory-limit", "4G"].
    """

    context_length: int
    """The most tokens that a sequence may have, its prompt included. The cache may set that."""
    end_tokens: tuple[int, ...]
    """The model's own."""
    vocabulary_size: int

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        ranks: int | None = None,
        threads: int | None = None,
        split: str | None = None,
        mesh: str | os.PathLike[str] | None = None,
        quantize: str | None = None,
        activations: str | None = None,
        encoder: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        options: Sequence[str | int | os.PathLike[str]] = (),
    ) -> None:
        refuse_nested_ranks(ranks)
        self._path = os.fspath(model)
        self._words = command_words(
            ["--generator"],
            options,
            ranks=ranks,
            threads=threads,
            split=split,
            mesh=mesh,
            quantize=quantize,
            activations=activations,
            encoder=encoder,
            draft=draft,
        )
        self._starting = threading.Lock()
        self._is_closed = False
        self._start()

    def _start(self) -> None:
        pool = WorkerPool(self._path, self._words)
        facts = self._ask(pool)
        self.context_length = int(facts["context_length"][0])
        self.vocabulary_size = int(facts["vocabulary_size"][0])
        self.end_tokens = tuple(facts["end_tokens"].tolist())
        self._pool = pool
        self._warn(pool)

    @staticmethod
    def _ask(pool: WorkerPool) -> dict[str, Any]:
        return dict(zip(pool.output_names(None), pool.run(None, {}, RunOptions()), strict=True))

    @staticmethod
    def _warn(pool: WorkerPool) -> None:
        for text in pool.new_notices() if wants_notices() else ():
            warnings.warn(text, NoticeWarning, stacklevel=4)

    def _live_pool(self) -> WorkerPool:
        with self._starting:
            if self._is_closed:
                raise UsageError("the generator is closed")
            if not self._pool.is_up():
                self._start()
            return self._pool

    @property
    def is_up(self) -> bool:
        """Whether the ranks are there. It neither waits for them nor starts them."""
        return self._pool.is_up()

    def counters(self) -> Counters:
        """Waits for the step that is under way."""
        facts = self._ask(self._live_pool())
        self.context_length = int(facts["context_length"][0])  # Other ranks have another cache.
        return Counters(*(int(facts[field.name][0]) for field in dataclasses.fields(Counters)))

    def stream(
        self,
        prompt: Prompt,
        *,
        encoder_inputs: Mapping[str, ArrayLike] | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        logprobs: int | None = None,
        end_tokens: Prompt = (),
        ignore_end_tokens: bool = False,
    ) -> Stream:
        """Starts a sequence, and returns once the ranks have taken it. None is the default.

        Raises UsageError for a bad setting, and RefusedError for a prompt that is empty, has an id
        outside the vocabulary, or does not fit into the context together with `max_tokens`.

        Args:
            encoder_inputs: By name, for a batch of 1, whose axis may be left out. So may an
                attention_mask of ones.
            max_tokens: By default, as many as the context has room for.
            temperature: 0 takes the likeliest token. That is the default, or 1 with a filter.
            top_k, top_p, min_p: Filters, which act in this order, after the temperature.
            repetition_penalty: Divides the positive logits of the prompt's and the new tokens, and
                multiplies the negative ones.
            presence_penalty, frequency_penalty: Come off the logit of a token that has been
                generated: once, and for each time.
            logit_bias: Added to the logits of these ids.
            seed: From 0 to 2**63 - 1. By default a random one.
            logprobs: Gives each Token its log-probability, and this many alternatives, up to 20.
            end_tokens: They end the sequence, as the model's own do.
            ignore_end_tokens: The model's own do not end it.
        """
        feed = _request(
            prompt,
            encoder_inputs=encoder_inputs,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            seed=seed,
            logprobs=logprobs,
            end_tokens=end_tokens,
            ignore_end_tokens=ignore_end_tokens,
        )
        return self._open([feed])[0]

    def _open(self, feeds: Sequence[dict[str, NDArray[Any]]]) -> list[Stream]:
        """All of them or none."""
        has_encoder = any(word.startswith("--encoder") for word in self._words)
        if not has_encoder and any(name.startswith("encoder.") for f in feeds for name in f):
            raise UsageError("encoder_inputs are for a Generator that has an encoder")
        pool = self._live_pool()
        with contextlib.ExitStack() as opened:
            streams = [opened.enter_context(Stream(self, pool, feed)) for feed in feeds]
            for stream in streams:
                stream._await_admission()
            self._warn(pool)
            opened.pop_all()
        return streams

    def generate(self, prompts: Iterable[Prompt], **settings: Any) -> list[list[Token]]:
        """The new tokens for each of the prompts, which run together. Takes stream's settings.

        `encoder_inputs` may also be a list, with those of each prompt.
        """
        settings["end_tokens"] = _integers("end_tokens", settings.get("end_tokens", ()))
        prompts, inputs = list(prompts), settings.pop("encoder_inputs", None)
        if not isinstance(inputs, Sequence):
            inputs = [inputs] * len(prompts)
        if len(inputs) != len(prompts):
            raise UsageError(f"got {len(prompts)} prompts, but {len(inputs)} encoder_inputs")
        pairs = zip(prompts, inputs, strict=True)
        streams = self._open([_request(p, encoder_inputs=own, **settings) for p, own in pairs])
        try:
            return [list(stream) for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def close(self) -> None:
        """Ends the ranks, and with them all sequences."""
        with self._starting:
            self._is_closed = True
            self._pool.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
