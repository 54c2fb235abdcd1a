"""Turns the vocabulary of a GGUF file into a tokenizer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from .._errors import RefusedError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # Of tokenizer.ggml.token_type.

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclasses.dataclass(frozen=True)
class _PreTokenizer:
    patterns: Sequence[str]
    """Each splits the pieces of the one before it."""
    whole_words: bool = False
    """A piece that is in the vocabulary is not merged from its bytes."""
    composes: bool = False
    """Text is first brought to NFC."""
    adds_start: bool = False
    """Unless the file says whether to."""


_LLAMA_3 = _PreTokenizer([_by_letters(r"\p{N}{1,3}")], whole_words=True, adds_start=True)
_QWEN_2 = _PreTokenizer([_by_letters(r"\p{N}")], composes=True)

# By tokenizer.ggml.pre.
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer([_GPT_2]),
    "smollm": _PreTokenizer([r"\p{N}", _GPT_2]),
    "llama-bpe": _LLAMA_3,
    "llama-v3": _LLAMA_3,
    "llama3": _LLAMA_3,
    "qwen2": _QWEN_2,
    "deepseek-r1-qwen": _QWEN_2,
    "tekken": _PreTokenizer([_by_case("", r"\p{N}")], whole_words=True, adds_start=True),
    "gpt-4o": _PreTokenizer([_by_case(f"{_CONTRACTION}?", r"\p{N}{1,3}")]),
}


def _byte_pairs(vocabulary: Mapping[str, Any], ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = vocabulary.get("pre")
    if name not in _PRE_TOKENIZERS:
        raise RefusedError(
            f"tokenizer.ggml.pre is {'missing' if name is None else repr(name)}, so how to split "
            f"text is not known; meshc knows {', '.join(_PRE_TOKENIZERS)}"
        )
    pre = _PRE_TOKENIZERS[name]
    merges = [tuple(merge.split(" ")) for merge in vocabulary["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.whole_words))
    if pre.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre.adds_start


def _sentence_piece(vocabulary: Mapping[str, Any], ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Any two tokens that spell a third are merged, the one with the highest score first."""
    tokens, kinds, scores = (vocabulary[key] for key in ("tokens", "token_type", "scores"))
    normal = sorted((i for i in ids.values() if kinds[i] == _NORMAL), key=lambda i: -scores[i])
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[i] for i in normal)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = tokens[kinds.index(_UNKNOWN)] if _UNKNOWN in kinds else None
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    there: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", True):
        there, back = [normalizers.Prepend("▁"), *there], [*back, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(there), decoders.Sequence(back)
    return tokenizer, True


def _build(vocabulary: Mapping[str, Any], strips_after_controls: bool) -> Tokenizer:
    kind, tokens = vocabulary["model"], vocabulary["tokens"]
    if kind not in ("gpt2", "llama"):
        raise RefusedError(f"tokenizer.ggml.model is {kind!r}; meshc knows gpt2 and llama")
    ids = {token: i for i, token in enumerate(tokens)}
    tokenizer, adds_start = (_byte_pairs if kind == "gpt2" else _sentence_piece)(vocabulary, ids)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips_after_controls and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, vocabulary["token_type"], strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
        ]
    )
    added = {"bos": vocabulary.get("add_bos_token", adds_start)}
    added["eos"] = vocabulary.get("add_eos_token", False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["bos"] * added["bos"] + ["$A"] + ["eos"] * added["eos"],
        special_tokens=[(end, vocabulary[f"{end}_token_id"]) for end in added if added[end]],
    )
    return tokenizer


def tokenizer_of(metadata: Mapping[str, Any]) -> Tokenizer:
    prefix = "tokenizer.ggml."
    vocabulary = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    # Phi-3's added tokens take in the spaces after them, for which GGUF has no key.
    strips = metadata.get("general.architecture") == "phi3" and vocabulary.get("model") == "llama"
    try:
        return _build(vocabulary, strips)
    except RefusedError:
        raise
    except KeyError as error:
        raise RefusedError(f"its vocabulary lacks {prefix}{error.args[0]}") from None
    except Exception as error:  # The library raises no narrower kind.
        raise RefusedError(f"its vocabulary does not hold together: {error}") from None
