"""Runs the dashboard's HTTP server on loopback, behind an access token."""

import errno
import os
import re
import secrets
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xce.api.connection import Connection
from xce.model.errors import XceError
from xce.web.connection import TimeoutConnection
from xce.web.pages import Dashboard
from xce.web.peers import peer_uid

DEFAULT_PORT = 8765

_LOOPBACK = "127.0.0.1"
_HOST = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::[0-9]{1,5})?", re.IGNORECASE)  # a tunnel has its own port
_TOKEN = re.compile(r"[A-Za-z0-9_-]{16,128}")
_POLICY = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'"
_HEADERS = [
    (b"content-security-policy", f"{_POLICY}; form-action 'self'; base-uri 'none'; frame-ancestors 'none'".encode()),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-frame-options", b"DENY"),
    (b"x-content-type-options", b"nosniff"),
]


class AuthMiddleware:
    """Requires the token as the first part of every path.

    A cookie would also be sent to other users' servers on this host. A request that may change something must also
    come from one of the dashboard's own pages, and from a process of its user: a token can leak through `ps`.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app = await self._choose(scope)
        await app({**scope, "root_path": f"/{self._token}"}, receive, send_with_headers)

    async def _choose(self, scope: Scope) -> ASGIApp:
        headers = Headers(scope=scope)
        if not _HOST.fullmatch(headers.get("host", "")):  # prevents DNS rebinding
            return PlainTextResponse("The dashboard answers only as localhost or 127.0.0.1.\n", 421)
        token, slash, _ = scope["path"].removeprefix("/").partition("/")
        if not secrets.compare_digest(token.encode(), self._token.encode()):
            return PlainTextResponse("Open the whole address that 'xce web' printed, with its token.\n", 403)
        if scope["method"] not in ("GET", "HEAD"):
            if headers.get("origin") != f"http://{headers['host']}":
                return PlainTextResponse("Only the dashboard's own pages may change jobs.\n", 403)
            if await run_in_threadpool(peer_uid, scope["client"], scope["server"]) != os.geteuid():
                return PlainTextResponse("Only a browser or SSH tunnel of the dashboard's user may change jobs.\n", 403)
        return self._app if slash else RedirectResponse(f"/{token}/")


def serve(port: int | None, token_file: Path | None, allow_actions: bool = False) -> None:
    token = _token_from_file(token_file.expanduser()) if token_file else secrets.token_urlsafe(18)
    with _listen(port) as listener:
        Connection().ask("cluster")
        # From here on it starts no daemon: an open page must not undo `xce down`.
        app = AuthMiddleware(Dashboard(TimeoutConnection(), f"/{token}", allow_actions).app, token)
        port = listener.getsockname()[1]
        print(f"http://{_LOOPBACK}:{port}/{token}/")
        print("Anyone on this machine who has this address can see what you can. Ctrl-C stops the dashboard.")
        if allow_actions:
            print("Its buttons change your own jobs, and work only in a browser or SSH tunnel that runs as you.")
        print(f"From another machine, first run: ssh -L {port}:{_LOOPBACK}:{port} {os.uname().nodename}", flush=True)
        config = uvicorn.Config(
            app, log_level="error", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=2
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(port: int | None) -> socket.socket:
    if port is not None and not 0 <= port <= 65535:
        raise XceError("--port takes a number from 1 to 65535, or 0 for any free one")
    try:
        listener = socket.create_server((_LOOPBACK, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        raise XceError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _token_from_file(path: Path) -> str:
    try:
        with suppress(FileExistsError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as new:
            new.write(secrets.token_urlsafe(18) + "\n")
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            token, mode = file.read(1000).strip(), os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise XceError(f"Cannot use {path}: {error.strerror}") from None
    if not _TOKEN.fullmatch(token):
        raise XceError(f"{path} must hold a token of 16 to 128 letters, digits, dashes and underscores")
    if mode & 0o006:
        raise XceError(f"Other users can read or change {path}. Run: chmod o-rw {path}")
    return token
