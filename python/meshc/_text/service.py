"""meshc serve --api openai: routes, limits, metrics, and the service's start and end."""

import argparse
import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import prometheus_client
from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._errors import UsageError
from . import api_embeddings, api_generation, encoder
from .access import Access
from .api_errors import ApiError, as_api_error
from .api_requests import ChatRequest, CompletionRequest, EmbeddingRequest, parse
from .connections import Connections
from .hub import find_model, is_hub_name
from .served_model import ServedModel

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MAX_QUEUE = 512
_HEALTH = ("/health", "/v2/health/ready", "/v2/health/live")
_GAUGES = ("pages", "pages_in_use", "pages_cached", "running", "waiting", "is_warm")
_REQUESTS: dict[str, type[ChatRequest | CompletionRequest | EmbeddingRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", default="8000")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--token-file", type=Path)
    parser.add_argument("--name")
    parser.add_argument("--draft")
    parser.add_argument("--max-body", type=int, default=8 << 20)
    parser.add_argument("--max-queue", type=int, default=128)
    parser.add_argument("--request-timeout", type=int, default=300)
    parser.add_argument("--idle-timeout", type=int, default=60)
    encoder.add_options(parser)


class _Service(Collector):
    def __init__(self, options: argparse.Namespace, access: Access, model: ServedModel) -> None:
        self._options, self._access, self._model = options, access, model
        path = Path(options.model).absolute()
        own_name = path.name if path.is_dir() else path.stem
        self._name = options.name or (options.model if is_hub_name(options.model) else own_name)
        self._created = int(time.time())
        self._queued = 0  # Requests, or their sequences if they have several.
        self._ending, self._abandoning = asyncio.Event(), asyncio.Event()
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._answered = prometheus_client.Counter(
            "meshc_requests", "Requests answered.", ["route", "code"], registry=self._registry
        )
        self._seconds = prometheus_client.Histogram(
            "meshc_inference_seconds", "Time to a whole reply.", ["model"], registry=self._registry
        )

    @property
    def _is_ready(self) -> bool:
        return self._model.ranks > 0 and not self._ending.is_set()

    def collect(self) -> Iterator[Metric]:
        gauges = {
            "ready": int(self._is_ready),
            "ranks": self._model.ranks,
            "queued_requests": self._queued,
        }
        for name, value in {
            **gauges,
            "restarts": self._model.restarts,
            **self._model.counters,
        }.items():
            kind = GaugeMetricFamily if name in (*gauges, *_GAUGES) else CounterMetricFamily
            metric = kind(f"meshc_{name}", name.replace("_", " "), labels=["model"])
            metric.add_metric([self._name], value)
            yield metric

    async def _metrics(self, _: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._registry)
        return web.Response(body=text, content_type="text/plain", charset="utf-8")

    async def _health(self, http: web.Request) -> web.Response:
        if http.path.endswith("live"):
            return web.json_response({"status": "ok"})
        if not self._is_ready:
            raise ApiError(503, "the service is starting or ending, or has lost its ranks")
        return web.json_response({"status": "ok", "ranks": self._model.ranks})

    def _require_name(self, name: str | None) -> None:
        if name not in (None, self._name, self._options.model):
            message = f"there is no such model; this service has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _models(self, http: web.Request) -> web.Response:
        self._require_name(name := http.match_info.get("name"))
        own = {"id": self._name, "object": "model", "created": self._created, "owned_by": "meshc"}
        return web.json_response(own if name else {"object": "list", "data": [own]})

    @contextlib.contextmanager
    def _queueing(self, count: int) -> Iterator[None]:
        most = self._options.max_queue
        if self._queued + count > most:
            raise ApiError(429, f"{most} sequences are waiting or running; try again later")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    async def _read(self, http: web.Request) -> Any:
        try:
            body = await asyncio.wait_for(http.read(), self._options.request_timeout)
        except asyncio.TimeoutError:
            raise ApiError(408, "the body did not arrive within the service's timeout") from None
        kind = _REQUESTS[http.path]
        if (kind is EmbeddingRequest) == self._model.is_decoder:
            does = "generates text" if self._model.is_decoder else "gives embeddings"
            raise ApiError(400, f"the model {self._name!r} only {does}", param="model")
        request = parse(kind, body)
        self._require_name(request.model)
        return request

    async def _infer(self, http: web.Request) -> web.StreamResponse:
        if self._ending.is_set():
            raise ApiError(503, "the service is ending")
        with self._queueing(1):
            request, running = await self._read(http), self._model.require()
            with self._seconds.labels(self._name).time():
                if isinstance(running, api_embeddings.Merger):
                    return await api_embeddings.answer(running, request, self._name)
                count, most = request.n * len(request.prompts()), self._options.max_queue
                if count > most:
                    raise ApiError(400, f"a request may have {most} choices in all", param="n")
                with self._queueing(count - 1):
                    return await api_generation.answer(http, running, request, self._name)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        with self._connections.in_use(request.protocol):
            try:
                self._access.check(request, is_public=request.path in _HEALTH)
                if request.query_string:
                    raise ApiError(400, "no route takes a query")
                response = await handler(request)
            except Exception as error:
                response = as_api_error(error).response()
        self._answered.labels(resource.canonical if resource else "other", response.status).inc()
        return response

    def _runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._guard], client_max_size=self._options.max_body)
        app.add_routes(web.post(path, self._infer) for path in _REQUESTS)
        app.add_routes(web.get(path, self._health) for path in _HEALTH)
        app.add_routes(web.get(p, self._models) for p in ("/v1/models", "/v1/models/{name:.+}"))
        app.add_routes([web.get("/metrics", self._metrics)])
        return web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=5)

    def _on_signal(self) -> None:
        (self._abandoning if self._ending.is_set() else self._ending).set()

    async def _serve_until_drained(self) -> None:
        supervisor = asyncio.create_task(self._model.supervise())
        while not self._abandoning.is_set() and (self._queued or not self._ending.is_set()):
            await asyncio.wait([supervisor], timeout=0.25)
            if supervisor.done():
                supervisor.result()
            self._connections.sweep()
            self._model.log_notices()
        supervisor.cancel()

    async def run(self, listener: Any, url: str) -> None:
        loop, runner = asyncio.get_running_loop(), self._runner()
        await runner.setup()
        assert runner.server
        self._connections = Connections(runner.server, self._options.idle_timeout)
        server = await loop.create_server(self._connections.accept, sock=listener, backlog=1024)
        try:
            await self._model.start()
            gc.freeze()  # A collection that visited the modules would hold up the ranks.
            for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
                if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    loop.add_signal_handler(number, self._on_signal)
            print(f'Serving "{self._name}" at {url}/v1', flush=True)
            await self._serve_until_drained()
        finally:
            server.close()
            await self._model.stop()
            await runner.cleanup()


def run(options: argparse.Namespace, for_ranks: list[str]) -> None:
    if options.max_queue > _MAX_QUEUE:
        raise UsageError(f"--max-queue {options.max_queue}: at most {_MAX_QUEUE}")
    logging.getLogger("aiohttp.server").disabled = True  # It reports every malformed request.
    access = Access(options.host, options.token_file)
    listener, url = access.listen(options.port)
    model = ServedModel(find_model(options.model), options, for_ranks)
    asyncio.run(_Service(options, access, model).run(listener, url))
