"""An .npy file that is written a window of rows at a time, and survives a kill.

Until it is whole it is FILE.partial (format 1): the .npy file at its full size, then 32 bytes for
each window, and last 32 bytes that stand for the job. The job's are a digest of all that the
vectors depend on. A window's are the SHA-256 of its rows, so nothing has to be synced: a window
counts as finished if its rows match."""

import fcntl
import hashlib
import io
import os
from pathlib import Path

import numpy as np

from .._errors import RefusedError
from .pooling import Vectors

WINDOW = 2048  # Rows.
_DIGEST = 32


class VectorFile:
    def __init__(self, path: Path) -> None:
        """Takes the lock, and changes no byte."""
        if path.exists() and not path.is_file():
            raise RefusedError(f"{path}: is no regular file; -o names the .npy file")
        if not path.parent.is_dir():
            raise RefusedError(f"{path}: its folder does not exist")
        self._path, self._partial = path, path.with_name(path.name + ".partial")
        self._file = os.fdopen(os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._file.fileno()), self._partial.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            self._file.close()
            raise RefusedError(f"{path}: another command is writing it") from None
        self._may_hold_work = bool(self._read(0, 1))

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def _write(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        self._file.write(data)
        self._file.flush()

    def begin(self, job: bytes, rows: int, width: int, *, restart: bool) -> None:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        )
        self._start, self._row_bytes = header.tell(), 4 * width
        self._end = self._start + rows * self._row_bytes
        job_offset = self._end + -(-rows // WINDOW) * _DIGEST
        if restart:
            self._file.truncate(0)
            self._may_hold_work = False
        if self._may_hold_work and self._read(job_offset, _DIGEST + 1) != job:
            raise RefusedError(
                f"{self._partial}: holds unfinished vectors of other texts, or of another model or "
                "pooling; go on with those, or discard them with --restart"
            )
        self._write(job_offset, job)
        self._write(0, header.getvalue())

    def _offset(self, window: int) -> int:
        return min(self._start + window * WINDOW * self._row_bytes, self._end)

    def has(self, window: int) -> bool:
        rows = self._read(self._offset(window), self._offset(window + 1) - self._offset(window))
        return hashlib.sha256(rows).digest() == self._read(self._end + window * _DIGEST, _DIGEST)

    def put(self, window: int, vectors: Vectors) -> None:
        rows = vectors.astype("<f4").tobytes()
        self._write(self._offset(window), rows)
        self._write(self._end + window * _DIGEST, hashlib.sha256(rows).digest())
        self._may_hold_work = True

    def finish(self) -> None:
        """NumPy reads the file with the digests too, so a kill here loses nothing."""
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        self._file.truncate(self._end)

    def close(self) -> None:
        if not self._may_hold_work:
            self._partial.unlink(missing_ok=True)
        self._file.close()
