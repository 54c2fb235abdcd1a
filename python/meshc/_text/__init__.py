"""Text in and out, on the libraries of the extra `text`. Only `generator` imports without them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .._errors import UsageError


def may_be_hub_name(model: str) -> bool:
    """A name whose first part is a folder here is a path, even if it is mistyped."""
    first, slash, _ = model.partition("/")
    return bool(slash) and not Path(first).exists()


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    """Round the import of another module of this package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f'text needs meshc\'s extra "text", and {error.name} is missing; '
            "in meshc's sources, run: pip install '.[text]'"
        ) from None
