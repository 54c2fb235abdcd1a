"""A model's chat template, in Jinja's sandbox, with what transformers gives such templates."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from .._errors import RefusedError


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    allowed = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` are the texts of such as bos_token."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        try:
            self._template = sandbox.from_string(source, globals=dict(tokens))
        except jinja2.TemplateSyntaxError as error:
            raise RefusedError(f"line {error.lineno} of the chat template: {error}") from None

    def render(self, messages: list[dict[str, str]], switches: Mapping[str, bool]) -> str:
        """Ends where the assistant is to go on."""
        try:
            return self._template.render(
                {"tools": None, "documents": None, "add_generation_prompt": True}
                | dict(switches)
                | {"messages": messages}
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RefusedError(f"the model's chat template refuses this: {error}") from None
