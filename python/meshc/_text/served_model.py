"""The model behind the service, whose ranks are started again when they are lost."""

import argparse
import asyncio
import dataclasses
from pathlib import Path

from .._errors import Error, RanksLostError, RefusedError
from .._pool import WorkerPool
from .api_embeddings import Merger
from .api_errors import ApiError, log
from .encoder import Encoder, onnx_file
from .folder import folder_of, is_gguf, states_decoder
from .generator import Generator

_CHECK_SECONDS, _LONGEST_PAUSE = 0.25, 30
_MODEL_ENDINGS = (".gguf", ".safetensors", ".onnx", ".onnx_data", ".data", ".plan")


class _ServedGenerator(Generator):
    def _start(self) -> None:
        """Only the first time. Later the service does it, once it has checked the files."""
        if hasattr(self, "_pool"):
            raise RanksLostError("the ranks have ended")
        super()._start()

    def close(self) -> None:
        """To the sequences that are open, this is a loss of the ranks, and no fault of theirs."""
        self._pool.close()


def _stamps(model: Path) -> dict[str, tuple[int, ...]]:
    """Of the model's file, its further parts, and its settings."""
    if (model / "onnx").is_dir() and not states_decoder(model):
        model = onnx_file(model)
    stem = model.name.partition("-00001-of-")[0]
    near = model.iterdir() if model.is_dir() else model.parent.iterdir()
    paths = [p for p in near if p.suffix in _MODEL_ENDINGS]
    paths = paths if model.is_dir() else [model, *(p for p in paths if p.name.startswith(stem))]
    if not is_gguf(model):
        names = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
        paths += [folder_of(model) / name for name in names]
    stats = {path.name: path.stat() for path in paths if path.exists()}
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns) for name, s in stats.items()}


class ServedModel:
    def __init__(self, path: Path, options: argparse.Namespace, for_ranks: list[str]) -> None:
        self._path, self._options, self._for_ranks = path, options, for_ranks
        self.is_decoder = is_gguf(path) or states_decoder(folder_of(path))
        for name in ("pooling", "normalize", "max_length") if self.is_decoder else ("draft",):
            if getattr(options, name):
                kind = "an encoder" if self.is_decoder else "a decoder"
                raise RefusedError(f"--{name.replace('_', '-')} is for {kind}, unlike {path}")
        self._stamps = _stamps(path)
        self.running: Generator | Merger | None = None
        self._restarts = 0  # Without those that the running pool has made itself.
        self.counters: dict[str, int] = {}

    @property
    def _pool(self) -> WorkerPool | None:
        if isinstance(self.running, Merger):
            return self.running.encoder.pool
        return self.running._pool if self.running else None

    @property
    def ranks(self) -> int:
        """0 unless they are ready. With --min-ranks, requests then wait for the next ones."""
        return self._pool.standing()[0] if self._pool else 0

    @property
    def restarts(self) -> int:
        return self._restarts + (self._pool.standing()[1] if self._pool else 0)

    def log_notices(self) -> None:
        for text in self._pool.new_notices() if self._pool else ():
            log(text)

    def _open(self) -> Generator | Merger:
        now = _stamps(self._path)
        for name in sorted(self._stamps | now):
            if self._stamps.get(name) != now.get(name):
                raise RefusedError(f"{name} has changed; restart the service to take the new model")
        if not self.is_decoder:
            return Merger(Encoder(self._path, self._options, self._for_ranks))
        generator = _ServedGenerator(self._path, draft=self._options.draft, options=self._for_ranks)
        _ = generator._language
        return generator

    async def start(self) -> None:
        self.running = await asyncio.to_thread(self._open)

    def require(self) -> Generator | Merger:
        if not self.running:
            raise ApiError(503, "the ranks are starting")
        return self.running

    async def stop(self) -> None:
        self.log_notices()
        self._restarts = self.restarts
        running, self.running = self.running, None
        if running:
            await asyncio.to_thread(
                running.encoder.close if isinstance(running, Merger) else running.close
            )

    async def _check(self, running: Generator | Merger) -> None:
        limit = self._options.request_timeout
        if isinstance(running, Generator):
            try:
                counters = await asyncio.wait_for(asyncio.to_thread(running.counters), limit)
                self.counters = dataclasses.asdict(counters)
            except RanksLostError:
                if not running.is_up:  # Else the pool is finding other ranks.
                    raise
            return
        self.counters = {"merged_requests": running.merged}
        if not running.encoder.is_up:
            raise RanksLostError("the ranks have ended")
        if running.busy_since and asyncio.get_running_loop().time() - running.busy_since > limit:
            raise asyncio.TimeoutError

    async def supervise(self) -> None:
        """Until it is cancelled."""
        pause = _CHECK_SECONDS
        while True:
            try:
                if not self.running:
                    self._restarts += 1
                    await self.start()
                await self._check(self.require())
                pause = _CHECK_SECONDS
            except (Error, OSError, asyncio.TimeoutError) as error:
                log(f"{str(error) or 'no answer within --request-timeout'}; the ranks start again")
                await self.stop()
                pause = min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
