"""meshc-text, to which the program hands its commands on text, with their options checked."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from .._errors import Error, RefusedError, UsageError
from . import needing_extra

_MODULES = {"chat": ".chat", "embed": ".embed", "serve": ".service"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _show_notice(message: Warning | str, *_: object, **__: object) -> None:
    print(f"meshc: note: {message}", file=sys.stderr)


def _check_save_mesh(model: str, for_ranks: list[str]) -> None:
    """The ranks guard the files that they read. The tokenizer and its settings are read here."""
    from .folder import lies_in_folder
    from .hub import find_model

    for option, _, value in (word.partition("=") for word in for_ranks):
        path = Path(value)
        is_setting = option == "--save-mesh" and path.suffix in (".json", ".jinja")
        if is_setting and path.is_file() and lies_in_folder(find_model(model), path):
            raise UsageError(
                f"--save-mesh {path} would overwrite a file in the model's folder; "
                "name another file"
            )


def _run(words: list[str]) -> None:
    if not words or words[0] not in _MODULES:
        raise UsageError('this program is for meshc\'s own use; see "meshc --help"')
    with needing_extra():
        command = importlib.import_module(_MODULES[words[0]], __package__)
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("model")
        command.add_options(parser)
        # An option and its value are one word, and each operand is a word without a dash.
        named = [word for word in words[1:] if word.startswith("-")]
        operands = [word for word in words[1:] if not word.startswith("-")]
        options, for_ranks = parser.parse_known_args([*operands, *named])
        _check_save_mesh(options.model, for_ranks)
        command.run(options, for_ranks)


def main() -> int:
    warnings.showwarning = _show_notice
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The ranks have the cores.
    try:
        _run(sys.argv[1:])
    except (KeyboardInterrupt, BrokenPipeError) as error:
        number = signal.SIGPIPE if isinstance(error, BrokenPipeError) else signal.SIGINT
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"meshc: error: {place}{error.strerror or error}", file=sys.stderr)
        return 1 if error.filename else 3
    except Error as error:
        print(f"meshc: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, RefusedError) else 2 if isinstance(error, UsageError) else 3
    return 0
