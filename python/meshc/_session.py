"""A model that is kept ready to run, with ONNX Runtime's interface."""

import copy
import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike, NDArray

from ._communicator import Communicator, Member
from ._errors import Error, NoticeWarning, RanksLostError, UsageError
from ._options import (
    CPU,
    Providers,
    RunOptions,
    SessionOptions,
    check_providers,
    own_options,
    wants_notices,
)
from ._pool import WorkerPool, refuse_nested_ranks
from ._ranks import Ranks
from ._tensors import NodeArg
from ._words import command_words

_Self = TypeVar("_Self", bound="InferenceSession")


def _file_in_memory(content: bytes | bytearray | memoryview, owner: object) -> str:
    """A path that lasts as long as `owner`, and leaves nothing behind if this process is killed."""
    descriptor = os.memfd_create("model")
    weakref.finalize(owner, os.close, descriptor).atexit = False
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class InferenceSession:
    """A model that is kept ready to run on some ranks. Any thread may use it.

    Without `comm`, the session starts ranks of its own, which end when it is closed or collected,
    and with this process. With `comm`, the processes of that communicator are the ranks: all of
    them make the session, and call run, reset_state and close, in the same order.

    Args:
        path_or_bytes: An .onnx, .meshir or .plan file, or its contents; or the path of a GGUF file
            or a Hugging Face folder.
        sess_options: A meshc.SessionOptions.
        providers, provider_options: As for ONNX Runtime. meshc has only the CPU's provider.
        ranks: How many to start. By default what the model needs, or one.
        comm: An mpi4py communicator.
        threads: For each rank. By default its share of the cores.
        split: "auto", "pipeline", "tensor", "data", "spatial", or such as "data=2,tensor=3".
        mesh: A mesh configuration's file.
        dims: Fixed sizes of symbolic dimensions.
        carry: State that stays on the ranks. Each output feeds an input of the next run, as in
            {"present.*": "past_key_values.*"}.
        tiles: With `comm`, the inputs and outputs of which each rank has its own tile, and for
            each of their axes the number of parts.
        quantize: "q8_0" or "q4_0", the format in which the weights of products are stored.
        activations: "int8" or "f32", how products with quantised weights read their other operand.
        options: Further words of meshc's command line, such as ["--memory-limit", "4G"].
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | bytearray | memoryview,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        ranks: int | None = None,
        comm: Communicator | None = None,
        threads: int | None = None,
        split: str | None = None,
        mesh: str | os.PathLike[str] | None = None,
        dims: Mapping[str, int] | None = None,
        carry: Mapping[str, str] | None = None,
        tiles: Mapping[str, Sequence[int]] | None = None,
        quantize: str | None = None,
        activations: str | None = None,
        options: Sequence[str | int | os.PathLike[str]] = (),
    ) -> None:
        self._options = copy.deepcopy(own_options(sess_options, SessionOptions))
        notices = check_providers(providers, provider_options)
        if comm is None and tiles:
            raise UsageError("tiles need comm=, since only there each rank has a caller")
        if comm is None:
            refuse_nested_ranks(
                ranks, "to use the tasks as ranks, pass comm=mpi4py.MPI.COMM_WORLD instead"
            )
        own = [f"--dim={name}={size}" for name, size in (dims or {}).items()]
        own += [f"--carry={given}={fed}" for given, fed in (carry or {}).items()]
        for name, parts in (tiles or {}).items():
            own.append(f"--tile={name}={'x'.join(map(str, parts)) or 1}")
        words = command_words(
            own + self._options._words(),
            options,
            ranks=ranks,
            threads=threads,
            split=split,
            mesh=mesh,
            quantize=quantize,
            activations=activations,
        )

        if isinstance(path_or_bytes, bytes | bytearray | memoryview):
            path = _file_in_memory(path_or_bytes, owner=self)
        else:
            path = os.fspath(path_or_bytes)
        self._ranks: Ranks = WorkerPool(path, words) if comm is None else Member(path, words, comm)
        self._warn(notices + self._ranks.new_notices(), RunOptions())

    def _warn(self, notices: list[str], run: RunOptions) -> None:
        """In the name of the line that called the public method."""
        if notices and wants_notices(run, self._options):
            name = run.logid or self._options.logid
            for text in notices:
                warnings.warn(f"{name}: {text}" if name else text, NoticeWarning, stacklevel=3)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any] | Any]:
        """Runs the model once, and gives the named outputs, or all of them for None.

        With a communicator, rank 0 gives the whole inputs and gets the whole outputs, in whose
        place the other ranks get None. Each rank gives and gets its own tiles.
        """
        try:
            options = own_options(run_options, RunOptions)
        except UsageError as error:
            self._ranks.refuse_run(error)
            raise
        try:
            return self._ranks.run(output_names, input_feed, options)
        except RanksLostError as error:  # What mpirun has printed belongs to this error.
            raise RanksLostError("\n".join([str(error), *self._ranks.new_notices()])) from None
        finally:
            self._warn(self._ranks.new_notices(), options)

    def reset_state(self) -> None:
        """Forgets the carried state, so that the next run is like the first."""
        self._ranks.reset()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run needs."""
        return list(self._ranks.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out: those with a default, and carried state."""
        return list(self._ranks.optional_inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._ranks.outputs)

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {CPU: {}}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._warn(check_providers(providers, provider_options), RunOptions())

    def get_session_options(self) -> SessionOptions:
        """A copy of those that the session was made with."""
        return copy.deepcopy(self._options)

    def close(self) -> None:
        """Frees the ranks. Arrays that runs have given stay valid."""
        self._ranks.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Closing is collective, so an exception on one rank alone would hang here unseen.
        if isinstance(self._ranks, WorkerPool) or error is None or isinstance(error, Error):
            self.close()
