"""Ranks in other processes, which this one starts and drives."""

import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from ._errors import UsageError
from ._library import PROGRAM, encode, lib, word_list
from ._options import RunOptions
from ._ranks import Ranks
from ._tensors import Inputs, to_array

TICK_MS = 50  # How late Ctrl-C or RunOptions.terminate may be noticed.


def _launched_tasks() -> int:
    """How many copies of this script mpirun or srun has started."""
    variables = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID") == "0":
        # The other tasks of `srun --pty` do not run what is typed in its shell.
        variables = variables[: 2 if "MPI_LOCALNRANKS" in os.environ else 1]
    for variable in variables:
        with contextlib.suppress(KeyError, ValueError):
            return int(os.environ[variable])
    return 1


def refuse_nested_ranks(ranks: int | None, advice: str = "start this script by itself") -> None:
    if ranks not in (None, 1) and _launched_tasks() > 1:
        raise UsageError(
            f"each of the {_launched_tasks()} tasks of this job would start {ranks} more "
            f"ranks; {advice}"
        )


class _Handle:
    """A pointer that the library fills in, and that is freed with this object."""

    def __init__(self, free: Callable[[ctypes.c_void_p], None]) -> None:
        self.pointer = ctypes.c_void_p()
        finalizer = weakref.finalize(self, lambda p: free(p) if p else None, self.pointer)
        finalizer.atexit = False  # Other threads, and later exit handlers, may still use it.


def _stop(pool: _Handle, lock: threading.Lock) -> None:
    with lock:
        if pool.pointer:
            lib.meshc_private_stop(pool.pointer)


class WorkerPool(Ranks):
    def __init__(self, path: str, words: Sequence[str]) -> None:
        self._pool = _Handle(lib.meshc_close)
        self._sending, self._stopping = threading.Lock(), threading.Lock()
        self._afresh = False  # Whether the next request tells the ranks to forget their state.
        self._carries = any(word.partition("=")[0] == "--carry" for word in words)
        self._state_is_unknown = False
        weakref.finalize(self, _stop, self._pool, self._stopping)
        pool, done = self._pool.pointer, ctypes.c_int()
        try:
            lib.meshc_private_start(PROGRAM, word_list([*words, "--", path]), pool)
            while not done:
                lib.meshc_private_await_start(pool, TICK_MS, done)
        except BaseException:
            self.close()  # A notebook keeps the traceback, and with it this object.
            raise
        super().__init__(pool)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, ArrayLike], options: RunOptions
    ) -> list[NDArray[Any] | None]:
        self.require_open()
        options._raise_if_terminated()
        wanted, inputs = self.output_names(names), Inputs(feed)
        if self._state_is_unknown:
            raise UsageError(
                "a run was interrupted, and may or may not have changed the carried state; "
                "call reset_state() first"
            )
        request, done = _Handle(lib.meshc_private_release), ctypes.c_int()
        try:
            self._submit(inputs, request)
            while not done:
                options._raise_if_terminated()
                lib.meshc_private_await_run(request.pointer, TICK_MS, done)
        finally:
            if self._carries and request.pointer and not done:
                self._state_is_unknown = True
        results = (lib.meshc_private_result(request.pointer, encode(name)) for name in wanted)
        return [to_array(result.contents, owner=request) for result in results]

    def _submit(self, inputs: Inputs, request: _Handle) -> None:
        with self._sending:
            lib.meshc_private_submit(
                self._pool.pointer,
                inputs.tensors,
                len(inputs.tensors),
                self._afresh,
                request.pointer,
            )
            self._afresh = False

    def submit(self, feed: Mapping[str, ArrayLike]) -> _Handle:
        """For a request whose reply is a stream."""
        request = _Handle(lib.meshc_private_release)
        self._submit(Inputs(feed), request)
        return request

    def read(
        self, request: _Handle, to: "ctypes.Array[ctypes.c_char] | None", timeout_ms: int
    ) -> int | None:
        """How many bytes of the stream it has taken. None until the stream has begun."""
        n = ctypes.c_int64()
        lib.meshc_private_read(request.pointer, to, len(to) if to else 0, timeout_ms, n)
        return None if n.value < 0 else n.value

    def await_end(self, request: _Handle, timeout_ms: int) -> None:
        lib.meshc_private_await_end(request.pointer, timeout_ms)

    def cancel(self, request: _Handle) -> None:
        lib.meshc_private_cancel(request.pointer)

    def is_up(self) -> bool:
        return bool(lib.meshc_private_is_up(self._pool.pointer))

    def standing(self) -> tuple[int, int]:
        """How many ranks are ready, and how often --min-ranks has replaced them."""
        ranks, restarts = ctypes.c_int(), ctypes.c_int()
        lib.meshc_private_standing(self._pool.pointer, ranks, restarts)
        return ranks.value, restarts.value

    def refuse_run(self, error: Exception) -> None:
        """No other caller takes part in a run."""

    def reset(self) -> None:
        self.require_open()
        with self._sending:
            self._afresh, self._state_is_unknown = True, False

    def close(self) -> None:
        self.closed = True
        _stop(self._pool, self._stopping)
