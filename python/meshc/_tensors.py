"""Arrays and descriptions of ports, between NumPy's form and the library's."""

import ctypes
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import RefusedError
from ._library import Tensor, decode, encode

# By meshc_type: NumPy's name, and ONNX's.
_TYPES = {
    1: ("float32", "float"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("float64", "double"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
}
_NUMBERS = {name: number for number, (name, _) in _TYPES.items()}


@dataclasses.dataclass(frozen=True)
class NodeArg:
    """An input or output, as far as it is known before a run."""

    name: str
    type: str
    """Such as "tensor(float)"; "tensor(undefined)" if only a run can tell."""
    shape: list[int | str | None]
    """By axis: its size, its symbol, or None. Empty for a scalar, and if the axes are unknown."""


def read_ports(port_at: Callable[[int], Any], optional: bool = False) -> list[NodeArg]:
    ports = []
    for pointer in itertools.takewhile(bool, map(port_at, itertools.count())):
        port = pointer.contents
        shape: list[int | str | None] = []
        for axis in range(port.n_axes):
            size, symbol = port.shape[axis], port.symbols[axis]
            shape.append(size if size >= 0 else symbol and decode(symbol))
        element = _TYPES[port.type][1] if port.type else "undefined"
        if bool(port.optional) == optional:
            ports.append(NodeArg(decode(port.name), f"tensor({element})", shape))
    return ports


def _dense_array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise RefusedError(f'the input "{name}" is no array: {error}') from error
    if array.dtype.name not in _NUMBERS:
        raise RefusedError(f'the input "{name}" is of {array.dtype}, which meshc does not take')
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.require(array, native, ["C_CONTIGUOUS", "ALIGNED"])


class Inputs:
    """A run's inputs as the library takes them. Only what is not dense already is copied."""

    def __init__(self, feed: Mapping[str, ArrayLike]) -> None:
        self._arrays = {name: _dense_array(name, value) for name, value in feed.items()}
        self.tensors = (Tensor * len(self._arrays))()
        for tensor, (name, array) in zip(self.tensors, self._arrays.items(), strict=True):
            tensor.name = encode(name)
            tensor.type = _NUMBERS[array.dtype.name]
            tensor.n_axes = array.ndim
            tensor.shape = (ctypes.c_int64 * array.ndim)(*array.shape)
            tensor.data = array.ctypes.data


class _Memory:
    """The base of an array whose data belongs to `owner`."""

    def __init__(self, tensor: Tensor, dtype: str, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape[: tensor.n_axes]),
            "typestr": np.dtype(dtype).str,
            "data": (tensor.data, False),
        }


def to_array(tensor: Tensor, owner: object = None) -> NDArray[Any]:
    """Shares the data if `owner` keeps that valid, and else copies it.

    NumPy has no bfloat16, so those become float32, which holds each of them exactly.
    """
    dtype = _TYPES[tensor.type][0]
    shape = tensor.shape[: tensor.n_axes]
    if 0 in shape:
        return np.empty(shape, "float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":
        bits = np.asarray(_Memory(tensor, "uint16", owner)).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    array = np.asarray(_Memory(tensor, dtype, owner))
    return array.copy() if owner is None else array
