"""Runs an ONNX model or a mesh program across MPI ranks, with ONNX Runtime's interface.

with meshc.InferenceSession("model.onnx", ranks=4) as session:
    (logits,) = session.run(None, {"ids": ids})
"""

from ._errors import Error, RanksLostError, RefusedError, RunError, UsageError
from ._library import version as _version
from ._session import InferenceSession
from ._tensors import NodeArg

__version__: str = _version()

__all__ = [
    "Error",
    "InferenceSession",
    "NodeArg",
    "RanksLostError",
    "RefusedError",
    "RunError",
    "UsageError",
]
