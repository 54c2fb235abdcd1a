"""Failures in the form of OpenAI's API."""

import sys
import traceback
from typing import Any

from aiohttp import web

from .._errors import Error, RanksLostError, RefusedError, UsageError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> web.Response:
        challenge = {"WWW-Authenticate": "Bearer"} if self.status == 401 else None
        return web.json_response(self.body, status=self.status, headers=challenge)


def log(text: object) -> None:
    print(f"meshc: note: {text}", file=sys.stderr, flush=True)


def as_api_error(error: Exception) -> ApiError:
    """What may name a path of the server's goes only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.text or error.reason)
    if isinstance(error, web.RequestPayloadError):
        return ApiError(400, "the body cannot be read as its headers describe it")
    if isinstance(error, RefusedError | UsageError):
        return ApiError(400, str(error))
    log(error if isinstance(error, Error) else "".join(traceback.format_exception(error)))
    if isinstance(error, RanksLostError):
        return ApiError(503, "the ranks were lost, and are starting again")
    return ApiError(500, "the request failed; the service's log has the cause")
