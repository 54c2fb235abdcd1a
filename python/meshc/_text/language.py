"""A decoder's tokenizer and chat template, from its GGUF file or its folder."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from .._errors import RefusedError
from .folder import (
    folder_of,
    gguf_metadata,
    is_gguf,
    read_json,
    read_tokenizer,
    reading_settings,
    require_unicode,
)
from .template import ChatTemplate
from .vocabulary import tokenizer_of

Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "user", "assistant")
_BREAK = "\ufdd0\ufdef"  # Noncharacters, which Unicode keeps for a program's own use.

# A byte-level vocabulary spells a visible byte as itself, and the others from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + i): b for i, b in enumerate(b for b in range(256) if b not in _VISIBLE)}


def _is_text_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and set(message) == {"role", "content"}
        and message["role"] in _ROLES
        and isinstance(message["content"], str)
    )


class _ChatEncoder:
    """Keeps a message from spelling a control token.

    A tokenizer cuts out its added tokens first, and then normalises the rest. So a break after the
    first character hides such a token, and the normaliser removes the break again."""

    def __init__(self, tokenizer: Tokenizer, source: str, tokens: Mapping[str, str]) -> None:
        self._template = ChatTemplate(source, tokens)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._added = tokenizer.get_added_tokens_decoder()
        special = {i for i, t in self._added.items() if t.special or t.content in tokens.values()}
        written = {
            i
            for i, token in self._added.items()
            if token.content in source and len(token.content.strip(" \t\n▁")) > 1
        }
        self._tokenizer.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in (self._added[i] for i in special | written)
                if t.normalized
            ]
        )
        after = [tokenizer.normalizer] if tokenizer.normalizer else []
        self._tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *after])
        # An earlier reply keeps the marks that the model writes, such as those round its thoughts.
        self._controls = dict.fromkeys(_ROLES, special | written) | {"assistant": special}
        self._starts = {role: self._find_starts(ids) for role, ids in self._controls.items()}

    def _find_starts(self, controls: set[int]) -> re.Pattern[str]:
        """Where a control token could begin, also one that the next message would complete."""
        firsts = {self._added[i].content[0] for i in controls}
        spelt = [self._added[i].content for i in controls]
        beginnings = {text[:end] for text in spelt for end in range(1, len(text))}
        texts = {token.content for i, token in self._added.items() if i not in controls}
        others = "|".join(re.escape(text) for text in texts - beginnings if text[0] in firsts)
        return re.compile(f"(?!{others or '(?!)'})(?:{'|'.join(map(re.escape, firsts)) or '(?!)'})")

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _escape(self, role: str, content: str) -> dict[str, str]:
        escaped = self._starts[role].sub(rf"\g<0>{_BREAK}", require_unicode(content))
        for i in self._controls[role].intersection(
            self._ids(escaped) if escaped != content else ()
        ):
            if self._added[i].content in content:
                raise RefusedError(f"a message holds the control token {self._added[i].content}")
        return {"role": role, "content": escaped}

    def encode(self, messages: Messages, switches: Mapping[str, bool]) -> list[int]:
        escaped = [self._escape(message["role"], message["content"]) for message in messages]
        return self._ids(self._template.render(escaped, switches))


class Language:
    def __init__(self, model: Path) -> None:
        self._source: str | None
        self._tokens: dict[str, str] = {}
        with reading_settings(model):
            (self._read_gguf if is_gguf(model) else self._read_folder)(model)
        end = self.tokenizer.token_to_id(self._tokens.get("eos_token", ""))
        self.end_tokens: list[int] = [] if end is None else [end]
        self._anchor = self.tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.tokenizer.decode(self._anchor))

    def _read_gguf(self, model: Path) -> None:
        metadata = gguf_metadata(model)
        try:
            self.tokenizer = tokenizer_of(metadata)
        except RefusedError as error:
            raise RefusedError(f"{model}: {error}") from None
        self._source = metadata.get("tokenizer.chat_template")
        texts = metadata["tokenizer.ggml.tokens"]
        for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
            if (i := metadata.get(f"tokenizer.ggml.{key}_token_id")) in range(len(texts)):
                self._tokens[f"{name}_token"] = texts[i]

    def _read_folder(self, model: Path) -> None:
        folder = folder_of(model)
        self.tokenizer = read_tokenizer(folder)
        settings = read_json(folder / "tokenizer_config.json", {})
        source = settings.get("chat_template")
        if isinstance(source, list):
            source = next((t["template"] for t in source if t["name"] == "default"), None)
        path = folder / "chat_template.jinja"
        self._source = path.read_text("utf-8-sig") if path.exists() else source
        for key, token in (read_json(folder / "special_tokens_map.json", {}) | settings).items():
            text = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(text, str):
                self._tokens[key] = text

    @functools.cached_property
    def chat(self) -> _ChatEncoder:
        if not self._source or not isinstance(self._source, str):
            raise RefusedError(
                "the model has no chat template, so it can only continue a text; "
                "for a conversation, take its instruction-tuned version"
            )
        return _ChatEncoder(self.tokenizer, self._source, self._tokens)

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, prompt: str | Messages, most: int, switches: Mapping[str, bool]) -> list[int]:
        """A text far beyond `most` tokens is refused unread."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for i, message in enumerate(messages):
            if not _is_text_message(message):
                raise RefusedError(
                    f'messages[{i}] must have just a "content", which is a string, and a "role", '
                    f"which is one of {', '.join(_ROLES)}"
                )
        length = sum(len(message["content"]) + 1 for message in messages)
        if length > 16 * most and length > self._longest_token * most:
            raise RefusedError(f"{length} characters do not fit into a context of {most} tokens")
        if isinstance(prompt, str):
            ids: list[int] = self.tokenizer.encode_batch_fast([require_unicode(prompt)])[0].ids
            return ids
        return self.chat.encode(prompt, switches)

    def decode(self, ids: Sequence[int], *, is_start: bool = False, special: bool = False) -> str:
        """Many tokenizers drop a space at the start of a text, so other ids go behind a word."""
        before, skipped = ([], 0) if is_start else (self._anchor, self._anchor_length)
        text: str = self.tokenizer.decode([*before, *ids], skip_special_tokens=not special)
        return text[skipped:]

    def token_bytes(self, token: int) -> list[int]:
        """Its UTF-8, which may be a part of a character."""
        text, name = self.decode([token], special=True), self.tokenizer.id_to_token(token) or ""
        if "\ufffd" in text and (byte := re.fullmatch("<0x([0-9A-F]{2})>", name)):
            return [int(byte[1], 16)]
        if "\ufffd" in text and all(character in _BYTE_OF for character in name):
            return [_BYTE_OF[character] for character in name]
        return list(text.encode())
