"""/v1/embeddings. The texts of all requests that wait run in the same batches."""

import asyncio
import base64
import dataclasses
from typing import Any

import numpy as np
from aiohttp import web

from .._errors import RanksLostError, RefusedError, RunError, UsageError
from .api_errors import ApiError
from .api_requests import EmbeddingRequest
from .encoder import BATCH_TOKENS, Encoder
from .pooling import Vectors

_MERGED_TOKENS = 16 * BATCH_TOKENS  # Enough to sort by length, and few enough to answer soon.
_MAX_TOKENS = 300_000  # Of a request, as at OpenAI.
_MAX_CHARACTERS = 16 * _MAX_TOKENS


@dataclasses.dataclass
class _Waiting:
    rows: list[list[int]]
    result: "asyncio.Future[Vectors]"


class Merger:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.width = encoder.measure_width()
        self._most_tokens = _MERGED_TOKENS if encoder.keeps_rows_apart() else 1
        self.busy_since: float | None = None
        self.merged = 0
        """Requests that ran together with another."""
        self._waiting: list[_Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    async def embed(self, rows: list[list[int]]) -> Vectors:
        waiting = _Waiting(rows, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await waiting.result

    async def _work(self) -> None:
        while self._waiting:
            group, tokens = [], 0
            while self._waiting and tokens < self._most_tokens:
                if not (waiting := self._waiting.pop(0)).result.done():
                    group.append(waiting)
                    tokens += sum(map(len, waiting.rows))
            if group:
                await self._run(group)

    async def _run(self, group: list[_Waiting]) -> None:
        """If the group fails, its halves run by themselves, so that only the bad requests fail."""
        try:
            self.busy_since = asyncio.get_running_loop().time()
            rows = [row for waiting in group for row in waiting.rows]
            vectors = await asyncio.to_thread(self.encoder.embed, rows)
        except Exception as error:
            failure = error
            if not self.encoder.is_up:
                failure = RanksLostError(str(error))
            elif isinstance(error, RefusedError | UsageError):
                failure = RunError(str(error))  # The request was checked, and this names a path.
            if len(group) > 1 and not isinstance(failure, RanksLostError):
                await self._run(group[: len(group) // 2])
                await self._run(group[len(group) // 2 :])
            for waiting in group:
                if not waiting.result.done():
                    waiting.result.set_exception(failure)
            return
        finally:
            self.busy_since = None
        self.merged += len(group) * (len(group) > 1)
        for waiting in group:
            own, vectors = vectors[: len(waiting.rows)], vectors[len(waiting.rows) :]
            if not waiting.result.done():
                waiting.result.set_result(own)


def _read_rows(encoder: Encoder, texts: list[Any]) -> list[list[int]]:
    too_much = ApiError(400, f"input may have {_MAX_TOKENS} tokens in all", param="input")
    if sum(map(len, texts)) > _MAX_CHARACTERS:
        raise too_much
    is_text, vocabulary = isinstance(texts[0], str), encoder.tokenizer.get_vocab_size()
    rows = encoder.tokenize(texts) if is_text else [(r, len(r) > encoder.max_length) for r in texts]
    for i, (row, is_long) in enumerate(rows):
        if is_long:
            message = f"input[{i}] is longer than the model's {encoder.max_length} tokens"
            raise ApiError(400, message, param="input", code="context_length_exceeded")
        if max(row) >= vocabulary:
            message = f"input[{i}] has the id {max(row)}, but the model has {vocabulary} tokens"
            raise ApiError(400, message, param="input")
    if sum(len(row) for row, _ in rows) > _MAX_TOKENS:
        raise too_much
    return [row for row, _ in rows]


async def answer(merger: Merger, request: EmbeddingRequest, name: str) -> web.Response:
    if request.dimensions not in (None, merger.width):
        raise ApiError(400, f"dimensions must be the model's {merger.width}", param="dimensions")
    rows = await asyncio.to_thread(_read_rows, merger.encoder, request.input)
    vectors = await merger.embed(rows)
    if not np.isfinite(vectors).all():
        raise RunError("the model gave a vector that is not finite")
    data = [
        {
            "object": "embedding",
            "index": i,
            "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if request.encoding_format == "base64"
            else vector.tolist(),
        }
        for i, vector in enumerate(vectors)
    ]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, rows)))
    return web.json_response({"object": "list", "data": data, "model": name, "usage": usage})
