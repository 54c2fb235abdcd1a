"""Who may reach the service. The rules are those of service/access.c and service/listener.c.

FROM_PAGES and OWN_HOSTS in tests/python/support/services.py test both services.
"""

import errno
import hmac
import re
import socket
from pathlib import Path

from aiohttp import web

from .._errors import RefusedError, UsageError
from .api_errors import ApiError

_MAX_TOKEN = 4096


def _read_token(path: Path) -> bytes:
    with path.open("rb") as file:
        token = file.read(_MAX_TOKEN + 1).removeprefix(b"\xef\xbb\xbf").strip()
    if not re.fullmatch(b"[!-~]{1,%d}" % _MAX_TOKEN, token):
        raise RefusedError(
            f"{path}: must hold a token: one word of printable ASCII, such as "
            "`openssl rand -hex 32` gives"
        )
    return token


class Access:
    def __init__(self, host: str, token_file: Path | None) -> None:
        self._host, self._token = host, token_file and _read_token(token_file)
        names = "|".join(map(re.escape, ["localhost", "127.0.0.1", "[::1]", host]))
        self._own_host = re.compile(rf"({names})(:[0-9]*)?", re.IGNORECASE)

    def listen(self, port: str) -> tuple[socket.socket, str]:
        """The socket, and its URL."""
        if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
            raise UsageError(f"--port {port}: expected a number from 0 to 65535")
        try:
            found = socket.getaddrinfo(self._host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise RefusedError(f"--host {self._host}: {error}") from None
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not self._token and address[0] not in ("127.0.0.1", "::1"):
            raise UsageError(
                f"--host {self._host} may be reached by others, so it needs a bearer token; "
                "give one with --token-file FILE"
            )
        try:
            listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            option = "port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "host"
            raise RefusedError(
                f"cannot listen on {self._host}, port {port}: {error.strerror}; "
                f"choose another with --{option}"
            ) from None
        number = f"[{address[0]}]" if family == socket.AF_INET6 else str(address[0])
        return listener, f"http://{number}:{listener.getsockname()[1]}"

    def _is_foreign(self, name: str, value: str, host: str) -> bool:
        if name == "host":
            return not self._token and not self._own_host.fullmatch(value)
        if name == "origin":
            return value.lower() != f"http://{host.lower()}"
        return name == "sec-fetch-site" and value not in ("none", "same-origin")

    def check(self, request: web.BaseRequest, *, is_public: bool) -> None:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        presented = given.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if self._token and hmac.compare_digest(presented, self._token):
            return
        for name, value in request.headers.items():
            if self._is_foreign(name.lower(), value, request.headers.get("Host", "")):
                raise ApiError(
                    403,
                    f'a request with "{name}: {value}" may come from a web page, so it needs a '
                    "bearer token, which the service takes with --token-file",
                )
        if self._token and not is_public:
            message = 'this service needs its token, as "Authorization: Bearer TOKEN"'
            raise ApiError(401, message, code="invalid_api_key")
