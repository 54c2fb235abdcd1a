"""Turns the keywords that InferenceSession and Generator share into words of the command line."""

import os
from collections.abc import Sequence

from ._errors import UsageError

Word = str | int | os.PathLike[str]


def _text(word: Word) -> str:
    return os.fspath(word) if isinstance(word, os.PathLike) else str(word)


def command_words(
    own: Sequence[str], options: Sequence[Word], **keywords: Word | None
) -> list[str]:
    """A flag for each keyword that is not None, then the class's own words, then the user's."""
    if isinstance(options, str):
        raise UsageError(f"give the options as a list of words, such as {options.split()}")
    flags = {"-n" if name == "ranks" else f"--{name}": value for name, value in keywords.items()}
    words = [f"{flag}={_text(value)}" for flag, value in flags.items() if value is not None]
    return [*words, *own, *map(_text, options)]
