"""Runs an ONNX model or a mesh program across MPI ranks, with ONNX Runtime's interface.

with meshc.InferenceSession("model.onnx", ranks=4) as session:
    (logits,) = session.run(None, {"ids": ids})
"""

from ._errors import Error, NoticeWarning, RanksLostError, RefusedError, RunError, UsageError
from ._generator import Counters, Stream, Token
from ._library import version as _version
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from ._session import InferenceSession
from ._tensors import NodeArg
from ._text.generator import Generator
from ._text.reply import TextStream

__version__: str = _version()

__all__ = [
    "Counters",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Generator",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "NoticeWarning",
    "RanksLostError",
    "RefusedError",
    "RunError",
    "RunOptions",
    "SessionOptions",
    "Stream",
    "TextStream",
    "Token",
    "UsageError",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
