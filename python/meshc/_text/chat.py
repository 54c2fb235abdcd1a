"""meshc chat: a conversation in the terminal."""

import argparse
import contextlib
import io
import re
import sys
import time
from typing import Any

from .._errors import RanksLostError, RefusedError, RunError
from .generator import Generator
from .hub import find_model

_SETTINGS = {
    "--max-tokens": int,
    "--temperature": float,
    "--top-k": int,
    "--top-p": float,
    "--min-p": float,
    "--repetition-penalty": float,
    "--presence-penalty": float,
    "--frequency-penalty": float,
    "--seed": int,
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey it.


class _Text(argparse.Action):
    """Some versions of argparse turn the value "--" into an empty list."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: Any = None) -> None:
        setattr(options, self.dest, "--" if value == [] else value)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", action=_Text)
    parser.add_argument("--system", action=_Text)
    parser.add_argument("--draft")
    parser.add_argument("--end-token", type=int, action="append", default=[])
    parser.add_argument("--ignore-end-tokens", action="store_true")
    parser.set_defaults(seed=0)
    for name, kind in _SETTINGS.items():
        parser.add_argument(name, type=kind)


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


class _Conversation:
    def __init__(self, generator: Generator, options: argparse.Namespace) -> None:
        self._generator = generator
        self._opening = [{"role": "system", "content": options.system}] * bool(options.system)
        self._messages = list(self._opening)
        names = (flag[2:].replace("-", "_") for flag in _SETTINGS)
        self._settings: dict[str, Any] = {name: getattr(options, name) for name in names}
        self._settings["end_tokens"] = options.end_token
        self._settings["ignore_end_tokens"] = options.ignore_end_tokens

    def clear(self) -> None:
        self._messages = list(self._opening)

    def answer(self, text: str, *, is_interactive: bool) -> None:
        """Prints the reply as it comes. If Ctrl-C stops it, what was shown stays in the history."""
        messages = [*self._messages, {"role": "user", "content": text}]
        settings = self._settings
        pieces, first, is_terminal = [], 0.0, sys.stdout.isatty()
        with self._generator.stream(messages, **settings) as reply:
            try:
                for piece in reply:
                    first = first or time.perf_counter()
                    pieces.append(piece)
                    shown = _CONTROL_CHARACTER.sub("", piece) if is_terminal else piece
                    print(shown, end="", flush=True)
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
            finally:
                print(flush=True)
        self._messages = [*messages, {"role": "assistant", "content": "".join(pieces)}]
        remarks = []
        if is_interactive and len(pieces) > 1:
            rate = (len(reply.tokens) - 1) / (time.perf_counter() - first)
            remarks.append(f"{len(reply.tokens)} tokens, {rate:.1f} tokens/s")
        if reply.finish_reason is None:
            remarks.append("stopped")
        if reply.finish_reason == "length" and (is_interactive or not settings["max_tokens"]):
            remarks.append("cut at --max-tokens" if settings["max_tokens"] else "context full")
        if remarks:
            _note("; ".join(remarks))


def _converse(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):  # Importing it gives input() its line editing.
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
    _note("Ctrl-C stops a reply, /clear starts afresh, and /exit or Ctrl-D leaves")
    while True:
        try:
            text = input("> ").strip()
            if text == "/exit":
                return
            if text == "/clear":
                conversation.clear()
            elif text:
                conversation.answer(text, is_interactive=True)
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return
        except RanksLostError as error:
            _note(f"{error}; the next turn starts the ranks again")
        except (RefusedError, RunError) as error:
            _note(f"{error}; /clear starts afresh")


def run(options: argparse.Namespace, for_ranks: list[str]) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # A bad byte is then refused by its place.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    model = find_model(options.model)
    with Generator(model, draft=options.draft, options=for_ranks) as generator:
        _ = generator._language.chat  # A model without a template is refused at once.
        conversation = _Conversation(generator, options)
        if options.prompt is not None:
            conversation.answer(options.prompt, is_interactive=False)
        elif sys.stdin.isatty():
            _converse(conversation)
        else:
            for line in filter(None, map(str.strip, sys.stdin)):
                conversation.answer(line, is_interactive=False)
