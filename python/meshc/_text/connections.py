"""Closes the connections that are silent for too long, or too many."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from aiohttp import web

MAX_CONNECTIONS = 512


class Connections:
    def __init__(self, server: web.Server, idle_timeout: float) -> None:
        self._server, self._idle_timeout = server, idle_timeout
        self._waiting: dict[web.RequestHandler, float] = {}  # For their clients, and since when.
        self._unread: dict[web.RequestHandler, tuple[int, float]] = {}  # Bytes, and since when.

    def accept(self) -> asyncio.Protocol:
        if len(self._server.connections) >= MAX_CONNECTIONS and self._waiting:
            self._close(next(iter(self._waiting)))
        connection = self._server()
        self._waiting[connection] = time.monotonic()
        return connection

    def _close(self, connection: web.RequestHandler) -> None:
        self._waiting.pop(connection, None)
        if connection.transport:
            connection.transport.abort()

    @contextlib.contextmanager
    def in_use(self, connection: web.RequestHandler) -> Iterator[None]:
        self._waiting.pop(connection, None)
        try:
            yield
        finally:
            self._waiting[connection] = time.monotonic()

    def sweep(self) -> None:
        """A client that does not read its reply is silent too."""
        now, before, self._unread = time.monotonic(), self._unread, {}
        live = set(self._server.connections)
        for connection in live:
            if size := connection.transport.get_write_buffer_size() if connection.transport else 0:
                earlier, since = before.get(connection, (0, now))
                self._unread[connection] = size, since if size >= earlier else now
        silent = self._waiting | {c: since for c, (_, since) in self._unread.items()}
        for connection, since in silent.items():
            if now - since > (self._idle_timeout if connection in live else 1):
                self._close(connection)
