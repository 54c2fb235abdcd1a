"""A stream of tokens as a stream of text."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .._generator import Stream, Token

if TYPE_CHECKING:
    from .language import Language


class TextStream(Iterator[str]):
    """The pieces of a reply. None is empty or ends inside a character, and no stop string shows."""

    finish_reason: str | None = None
    """Once all has been read: "end", "stop", "length" or "cancelled"."""

    def __init__(
        self,
        stream: Stream,
        language: "Language",
        prompt_ids: Sequence[int],
        stop: Sequence[str],
        is_reply: bool,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.tokens: list[Token] = []
        """Those that have been read so far, an end token included."""
        self._stream, self._language, self._stop = stream, language, stop
        self._is_start = is_reply
        self._undecoded: list[int] = []
        self._held = ""  # It might yet become a stop string.

    @property
    def cached_tokens(self) -> int:
        return self._stream.cached_tokens

    def text_tokens(self, first: int) -> list[Token]:
        """`tokens` from that index on, without an end token."""
        return self.tokens[first : len(self.tokens) - (self._stream.finish_reason == "end")]

    def _decode_next(self) -> str:
        if (token := next(self._stream, None)) is not None:
            self.tokens.append(token)
            if self._stream.finish_reason != "end":
                self._undecoded.append(token)
        self.finish_reason = self._stream.finish_reason
        text = self._language.decode(self._undecoded, is_start=self._is_start)
        if text.endswith("\ufffd") and not self.finish_reason:
            return ""
        self._is_start &= not self._undecoded
        self._undecoded = []
        return text

    def _release(self, text: str) -> str:
        if starts := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self._stream.close()
            self.finish_reason = "stop"
            return text[: min(starts)]
        longest = 0 if self.finish_reason else max(map(len, self._stop), default=0)
        cut = max(len(text) - longest, 0)
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in self._stop):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def __next__(self) -> str:
        while not self.finish_reason:
            if piece := self._release(self._held + self._decode_next()):
                return piece
        raise StopIteration

    def _read_until(self, deadline: float) -> str:
        """All that comes before that time of time.monotonic(), or before the end."""
        text = ""
        if not self.finish_reason and (left := deadline - time.monotonic()) > 0:
            self._stream._await_end(left)
            while not self.finish_reason and self._stream.wait(0):
                text += self._release(self._held + self._decode_next())
        return text

    def close(self) -> None:
        """Cancels the sequence. Any thread may call it."""
        self._stream.close()

    def __enter__(self) -> "TextStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
