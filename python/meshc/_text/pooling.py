"""How an encoder's folder says that a text becomes one vector, in sentence-transformers' files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import RefusedError
from .folder import read_json

Vectors = NDArray[np.float32]

# Each takes the vectors of one text's tokens.
POOLINGS: dict[str, Callable[[Vectors], Any]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "mean": lambda tokens: tokens.mean(0),
    "mean_sqrt_len": lambda tokens: tokens.sum(0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "last": lambda tokens: tokens[-1],
}
_OTHER_NAMES = {"lasttoken": "last"}


def _mode(name: str) -> str:
    name = name.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
    return _OTHER_NAMES.get(name, name)


@dataclasses.dataclass(frozen=True)
class Recipe:
    modes: tuple[str, ...]
    """Their results stand side by side. Empty if the folder states none."""
    normalises: bool
    other_modules: tuple[str, ...]
    """Such as a dense layer. Only a model that gives the sentence's vector itself has them."""
    prefix: str
    lowers_case: bool
    max_length: int | None


def _read_modes(path: Path, prefix: str) -> tuple[str, ...]:
    settings = read_json(path, {})
    named = settings.get("pooling_mode") or []
    modes = [_mode(name) for name in ([named] if isinstance(named, str) else named)]
    if not modes:
        flagged = {_mode(key) for key, on in settings.items() if "pooling_mode_" in key and on}
        modes = [mode for mode in POOLINGS if mode in flagged] + sorted(flagged - set(POOLINGS))
    if not modes or not set(modes) <= set(POOLINGS):
        raise RefusedError(f"{path}: must state a pooling among {', '.join(POOLINGS)}")
    if prefix and not settings.get("include_prompt", True):
        raise RefusedError(f"{path}: meshc cannot leave the prompt out of the pooling")
    return tuple(modes)


def _read_max_length(folder: Path, stated: int | None) -> int | None:
    """A tokenizer without a limit states a huge one."""
    lengths = [
        read_json(folder / "tokenizer_config.json", {}).get("model_max_length"),
        read_json(folder / "config.json", {}).get("max_position_embeddings"),
    ]
    return stated or min((n for n in lengths if isinstance(n, int) and 0 < n < 1e9), default=None)


def read_recipe(folder: Path) -> Recipe:
    modules = {
        str(module.get("type")).rpartition(".")[2]: str(module.get("path", ""))
        for module in read_json(folder / "modules.json", [])
    }
    general = read_json(folder / "config_sentence_transformers.json", {})
    prefix = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    transformer = read_json(folder / "sentence_bert_config.json", {})
    pooling = modules.get("Pooling")
    return Recipe(
        modes=() if pooling is None else _read_modes(folder / pooling / "config.json", prefix),
        normalises="Normalize" in modules or not modules,
        other_modules=tuple(sorted(set(modules) - {"Transformer", "Pooling", "Normalize"})),
        prefix=prefix,
        lowers_case=bool(transformer.get("do_lower_case")),
        max_length=_read_max_length(folder, transformer.get("max_seq_length")),
    )
