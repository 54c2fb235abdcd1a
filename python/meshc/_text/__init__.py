"""Text in and out, on the libraries of the extra `text`. Only `generator` imports without them."""

import contextlib
from collections.abc import Iterator

from .._errors import UsageError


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
