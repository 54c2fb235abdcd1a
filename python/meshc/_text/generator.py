"""meshc.Generator: the generator of token ids, which also takes strings and chat messages."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _generator
from .._errors import UsageError
from . import may_be_hub_name, needing_extra
from .reply import TextStream

if TYPE_CHECKING:
    from .language import Language


def _is_text(prompt: object) -> bool:
    is_list = isinstance(prompt, Sequence) and len(prompt) > 0
    return isinstance(prompt, str) or (is_list and isinstance(prompt[0], Mapping))  # type: ignore[index]


def _find(model: str | os.PathLike[str]) -> Path:
    if not isinstance(model, str) or not may_be_hub_name(model):
        return Path(model)
    with needing_extra():
        from .hub import find_model

        return find_model(model)


class Generator(_generator.Generator):
    __doc__ = _generator.Generator.__doc__
    __module__ = "meshc"

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        self._model = _find(model).absolute()
        # Ranks that start again must find the same files, wherever the process has moved to.
        if (draft := arguments.get("draft")) not in (None, "lookup"):
            arguments["draft"] = _find(draft).absolute()
        for name in "encoder", "mesh":
            if arguments.get(name) is not None:
                arguments[name] = Path(arguments[name]).absolute()
        super().__init__(self._model, **arguments)

    @functools.cached_property
    def _language(self) -> "Language":
        with needing_extra():
            from .language import Language
        return Language(self._model)

    def _stream_text(
        self,
        prompt: Any,
        *,
        stop: str | Sequence[str] = (),
        template_switches: Mapping[str, bool] | None = None,
        **settings: Any,
    ) -> TextStream:
        """`prompt` may also be ids."""
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise UsageError("stop must be strings, none of them empty")
        language, is_text = self._language, _is_text(prompt)
        switches = template_switches or {}
        ids = language.encode(prompt, self.context_length, switches) if is_text else prompt
        if not settings.get("ignore_end_tokens"):
            own = [token for token in language.end_tokens if token < self.vocabulary_size]
            settings["end_tokens"] = [*settings.get("end_tokens", ()), *own]
        is_reply = is_text and not isinstance(prompt, str)
        return TextStream(super().stream(ids, **settings), language, ids, stops, is_reply)

    def stream(self, prompt: Any, **settings: Any) -> Any:
        """Gives tokens for a prompt of ids, and pieces of text for a string or chat messages.

        Text also takes `stop`, the strings that end it, and `template_switches`, such as
        {"enable_thinking": False}.
        """
        if _is_text(prompt):
            return self._stream_text(prompt, **settings)
        return super().stream(prompt, **settings)

    stream.__doc__ = f"{stream.__doc__}\n{_generator.Generator.stream.__doc__}"

    def generate(self, prompts: Iterable[Any], **settings: Any) -> Any:
        """A list with the new tokens, or the new text, for each of the prompts, which run together.

        One string or one conversation may stand for the list, and gives one string.
        """
        if _is_text(prompts):
            return self.generate([prompts], **settings)[0]
        prompts = list(prompts)
        if not any(map(_is_text, prompts)):
            return super().generate(prompts, **settings)
        with contextlib.ExitStack() as opened:
            streams = [opened.enter_context(self.stream(prompt, **settings)) for prompt in prompts]
            return ["".join(s) if isinstance(s, TextStream) else list(s) for s in streams]
