"""/v1/chat/completions and /v1/completions: sequences on the generator, and their replies."""

import asyncio
import contextlib
import dataclasses
import json
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aiohttp import web

from .._errors import RanksLostError, RefusedError
from .._generator import Token
from .api_errors import ApiError, as_api_error, log
from .api_requests import ChatRequest, CompletionRequest
from .generator import Generator
from .reply import TextStream

Request = ChatRequest | CompletionRequest
Json = dict[str, Any]

# Each event takes a core from the ranks for a moment. So with many requests, an event waits this
# many seconds after the one before it, and carries all the tokens that have come by then.
_PAUSE_FOR_EACH, _LONGEST_PAUSE = 0.007, 0.1
_MOST_LOSSES = 3  # Of the ranks, under one request.
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in, since JSON has no infinity.
# The refusals of check_length in driver/generate/generate.c, and of a text that is far too long.
_TOO_LONG = re.compile("the model's context length|fit into (the cache|a context)")


@dataclasses.dataclass
class _Piece:
    choice: int
    text: str
    tokens: list[Token]
    finish_reason: str | None = None


def _open(generator: Generator, request: Request, opened: contextlib.ExitStack) -> list[TextStream]:
    if (token := max(map(int, request.logit_bias), default=0)) >= generator.vocabulary_size:
        message = (
            f"logit_bias has the id {token}, but the model has {generator.vocabulary_size} tokens"
        )
        raise ApiError(400, message, param="logit_bias")
    streams = []
    for prompt in request.prompts():
        for choice in range(request.n):
            try:
                stream = generator._stream_text(prompt, **request.settings(choice))
            except RefusedError as error:
                param = "messages" if isinstance(request, ChatRequest) else "prompt"
                code = "context_length_exceeded" if _TOO_LONG.search(str(error)) else None
                raise ApiError(400, str(error), param=param, code=code) from None
            streams.append(opened.enter_context(stream))
    return streams


class _Sequences:
    """Threads open and read them, since both block. Closing it cancels them at any point."""

    _n_open = 0

    def __init__(self, generator: Generator, request: Request) -> None:
        _Sequences._n_open += 1
        self.streams: list[TextStream] = []
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[_Piece | Exception | None] = asyncio.Queue()
        self._closed = threading.Event()
        threading.Thread(target=self._lead, args=(generator, request), daemon=True).start()

    def _post(self, event: _Piece | Exception | None) -> None:
        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _lead(self, generator: Generator, request: Request) -> None:
        try:
            with contextlib.ExitStack() as opened:
                self.streams = _open(generator, request, opened)
                self._post(None)
                for choice in range(len(self.streams)):
                    threading.Thread(target=self._read, args=(choice,), daemon=True).start()
                self._closed.wait()
        except Exception as error:
            self._post(error)

    def _read(self, choice: int) -> None:
        stream, n_shown, due = self.streams[choice], 0, 0.0
        try:
            for first in stream:
                text = first + stream._read_until(due)
                others = _Sequences._n_open - 1
                due = time.monotonic() + min(others * _PAUSE_FOR_EACH, _LONGEST_PAUSE)
                tokens = stream.text_tokens(n_shown)
                self._post(_Piece(choice, text, tokens))
                n_shown += len(tokens)
        except Exception as error:
            self._post(error)
            return
        reason = "length" if stream.finish_reason == "length" else "stop"
        self._post(_Piece(choice, "", stream.text_tokens(n_shown), reason))

    async def next_event(self) -> _Piece | None:
        """First None, once all sequences have been accepted."""
        event = await self._events.get()
        if isinstance(event, Exception):
            raise event
        return event

    async def pieces(self) -> AsyncIterator[_Piece]:
        running = len(self.streams)
        while running and (piece := await self.next_event()):
            running -= piece.finish_reason is not None
            yield piece

    def close(self) -> None:
        _Sequences._n_open -= 1
        self._closed.set()


class _Replies:
    """The JSON for one request."""

    def __init__(self, generator: Generator, request: Request, name: str) -> None:
        self._language, self._request = generator._language, request
        self.is_chat = isinstance(request, ChatRequest)
        kind = "chat.completion" + ".chunk" * request.stream if self.is_chat else "text_completion"
        self.head = {
            "id": f"{'chat' * self.is_chat}cmpl-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }
        self._offsets: dict[int, int] = {}  # By choice: the length of its tokens' texts so far.

    def _scored(self, token: int, logprob: float | None) -> Json:
        text = self._language.decode([token], special=True)
        return {
            "token": text,
            "logprob": max(_LEAST_LOGPROB, logprob or 0.0),
            "bytes": self._language.token_bytes(token),
        }

    def _logprobs(self, piece: _Piece) -> Json | None:
        if self._request.logprobs is None or self._request.logprobs is False:
            return None
        rows = [
            self._scored(token, token.logprob)
            | {"top_logprobs": [self._scored(*other) for other in token.alternatives]}
            for token in piece.tokens
        ]
        if self.is_chat:
            return {"content": rows, "refusal": None}
        offsets = [self._offsets.get(piece.choice, 0)]
        for row in rows:
            offsets.append(offsets[-1] + len(row["token"]))
        self._offsets[piece.choice] = offsets.pop()
        return {
            "tokens": [row["token"] for row in rows],
            "token_logprobs": [row["logprob"] for row in rows],
            "top_logprobs": [
                {t["token"]: t["logprob"] for t in reversed([row, *row["top_logprobs"]])}
                for row in rows
            ],
            "text_offset": offsets,
        }

    def choice(self, piece: _Piece) -> Json:
        body: Json = {"text": piece.text}
        if self.is_chat and self._request.stream:
            body = {"delta": {"content": piece.text} if piece.text else {}}
        elif self.is_chat:
            body = {"message": {"role": "assistant", "content": piece.text, "refusal": None}}
        ending = {"logprobs": self._logprobs(piece), "finish_reason": piece.finish_reason}
        return {"index": piece.choice} | body | ending

    def usage(self, streams: Sequence[TextStream]) -> Json:
        prompts = streams[:: self._request.n]
        read, made = sum(len(s.prompt_ids) for s in prompts), sum(len(s.tokens) for s in streams)
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
        }


async def _answer_at_once(sequences: _Sequences, replies: _Replies) -> web.Response:
    wholes = [_Piece(i, "", []) for i in range(len(sequences.streams))]
    async for piece in sequences.pieces():
        whole = wholes[piece.choice]
        whole.text += piece.text
        whole.tokens += piece.tokens
        whole.finish_reason = piece.finish_reason
    choices = [replies.choice(whole) for whole in wholes]
    return web.json_response(
        replies.head | {"choices": choices, "usage": replies.usage(sequences.streams)}
    )


async def _answer_in_events(
    http: web.Request, sequences: _Sequences, replies: _Replies, request: Request
) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(http)

    async def send(event: Json) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with contextlib.suppress(ConnectionError):
        try:
            for i in range(len(sequences.streams) * replies.is_chat):
                opening = {"index": i, "delta": {"role": "assistant", "content": ""}}
                await send(replies.head | {"choices": [opening | {"finish_reason": None}]})
            async for piece in sequences.pieces():
                await send(replies.head | {"choices": [replies.choice(piece)]})
        except ConnectionError:
            raise
        except Exception as error:
            await send(as_api_error(error).body)
            return response
        if request.stream_options.include_usage:
            await send(replies.head | {"choices": [], "usage": replies.usage(sequences.streams)})
        await response.write(b"data: [DONE]\n\n")
    return response


async def answer(
    http: web.Request, generator: Generator, request: Request, name: str
) -> web.StreamResponse:
    """With --min-ranks, the pool repeats a sequence that has given no token. One that has is
    repeated here, unless the client has seen its tokens."""
    replies, losses = _Replies(generator, request, name), 0
    while True:
        with contextlib.closing(_Sequences(generator, request)) as sequences:
            await sequences.next_event()
            if request.stream:
                return await _answer_in_events(http, sequences, replies, request)
            try:
                return await _answer_at_once(sequences, replies)
            except RanksLostError as error:
                losses += 1
                has_begun = any(stream.tokens for stream in sequences.streams)
                if losses == _MOST_LOSSES or not has_begun or not generator.is_up:
                    raise
                log(f"a request runs again, since {error}")
