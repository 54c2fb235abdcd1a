"""The declarations of api/meshc.h and api/private.h. Every call releases the interpreter's lock."""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, RanksLostError, RefusedError, RunError, UsageError


def _built_file(name: str) -> Path:
    """An editable installation keeps these in another folder than the sources."""
    for folder in sys.modules[__package__].__path__:
        if Path(folder, name).exists():
            return Path(folder, name).absolute()
    raise ImportError(f"meshc's {name} has not been built; install the module with pip")


PROGRAM = os.fsencode(_built_file("meshc"))
lib = ctypes.CDLL(str(_built_file("libmeshc.so.0")))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("n_axes", c_int),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("n_axes", c_int),
        ("shape", POINTER(c_int64)),
        ("symbols", POINTER(c_char_p)),
        ("optional", c_int),
    )


def encode(text: str) -> bytes:
    if not isinstance(text, str):
        raise UsageError(f"expected a name, but got {text!r}")
    if "\0" in text:
        raise UsageError(f"{text!r} holds a NUL character")
    return text.encode(errors="surrogateescape")


def decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def word_list(words: Sequence[str]) -> "ctypes.Array[c_char_p]":
    """Ends with NULL."""
    return (c_char_p * (len(words) + 1))(*map(encode, words))


def version() -> str:
    return decode(lib.meshc_version())


_ERRORS = {1: RefusedError, 2: UsageError, 3: RunError, 5: RanksLostError}


def _raise_failure(status: int, *_: object) -> int:
    if status:
        raise _ERRORS.get(status, Error)(lib.meshc_error().decode(errors="backslashreplace"))
    return status


def _declare(name: str, result: Any, *arguments: Any) -> None:
    function = getattr(lib, f"meshc_{name}")
    function.restype, function.argtypes = result, arguments


def _declare_checked(name: str, *arguments: Any) -> None:
    """For a function that returns a status, which becomes an exception."""
    _declare(name, c_int, *arguments)
    getattr(lib, f"meshc_{name}").errcheck = _raise_failure


_declare("version", c_char_p)
_declare("error", c_char_p)
_declare_checked("open", c_char_p, c_int, POINTER(c_char_p), POINTER(c_void_p))
_declare("close", None, c_void_p)
_declare("input", POINTER(Port), c_void_p, c_size_t)
_declare("output", POINTER(Port), c_void_p, c_size_t)
_declare("notice", c_char_p, c_void_p, c_size_t)
_declare_checked("run", c_void_p, POINTER(Tensor), c_size_t)
_declare("result", POINTER(Tensor), c_void_p, c_char_p)
_declare_checked("reset", c_void_p)

_declare_checked("private_refuse", c_void_p, c_char_p)
_declare_checked("private_start", c_char_p, POINTER(c_char_p), POINTER(c_void_p))
_declare_checked("private_await_start", c_void_p, c_int, POINTER(c_int))
_declare_checked("private_submit", c_void_p, POINTER(Tensor), c_size_t, c_int, POINTER(c_void_p))
_declare_checked("private_await_run", c_void_p, c_int, POINTER(c_int))
_declare_checked("private_read", c_void_p, c_void_p, c_size_t, c_int, POINTER(c_int64))
_declare("private_cancel", None, c_void_p)
_declare("private_is_up", c_int, c_void_p)
_declare("private_standing", None, c_void_p, POINTER(c_int), POINTER(c_int))
_declare("private_result", POINTER(Tensor), c_void_p, c_char_p)
_declare("private_await_end", None, c_void_p, c_int)
_declare("private_release", None, c_void_p)
_declare("private_stop", None, c_void_p)
