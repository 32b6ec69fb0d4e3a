"""The explorer with no notebook: a Tornado server that only this machine's user can reach.

It listens on the loopback address. The page itself holds nothing private, and all else goes through one WebSocket,
which needs the secret token and the page's own origin. The token is in the address's fragment, and never in a cookie,
which a browser would also send to every other port.
"""

import asyncio
import json
import secrets
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, HTTPError, RequestHandler
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from ictlens.core.errors import InputError
from ictlens.viz.explorer import bundle
lazy from ictlens.viz.explorer.session import Session

_ADDRESS = "127.0.0.1"
_HOSTS = (_ADDRESS, "localhost")  # any other name may be a stranger's that was pointed at this machine
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


class _Local(RequestHandler):
    def prepare(self) -> None:
        if self.request.host_name not in _HOSTS:
            raise HTTPError(403)


class _File(_Local):
    def initialize(self, text: str, kind: str) -> None:
        self._text, self._kind = text, kind

    def get(self) -> None:
        self.set_header("Content-Type", f"{self._kind}; charset=utf-8")
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")
        self.write(self._text)


class _Socket(_Local, WebSocketHandler):
    """Tornado itself refuses a page of another origin."""

    def initialize(self, session: Session, token: str, sockets: set[_Socket]) -> None:
        self._session, self._token, self._sockets = session, token, sockets
        self._loop = asyncio.get_running_loop()

    def prepare(self) -> None:
        super().prepare()
        if not secrets.compare_digest(self.get_query_argument("token", "").encode(), self._token.encode()):
            raise HTTPError(403)

    def open(self, *args: str, **kwargs: str) -> None:
        self.set_nodelay(True)
        self._sockets.add(self)
        self._session.listeners.append(self._listener)

    def on_message(self, message: str | bytes) -> None:
        self._session.receive(json.loads(message))

    def on_close(self) -> None:
        if self in self._sockets:
            self._sockets.remove(self)
            self._session.listeners.remove(self._listener)

    def _listener(self, message: dict[str, Any]) -> None:
        self._loop.call_soon_threadsafe(self._send, message)

    def _send(self, message: dict[str, Any]) -> None:
        with suppress(WebSocketClosedError):
            self.write_message(message).add_done_callback(asyncio.Future.exception)


class Server:
    """It takes its port at once, so that a port which is in use is reported before a model loads."""

    def __init__(self, port: int = 0) -> None:
        try:
            self._sockets = bind_sockets(port, _ADDRESS)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}; choose another, or 0 for any") from error
        self._token = secrets.token_urlsafe(32)
        self.url = f"http://{_ADDRESS}:{self._sockets[0].getsockname()[1]}/#{self._token}"

    def run(self, session: Session, *, browser: bool) -> None:
        """Serve until Ctrl-C."""
        # Other users of the machine can read a browser's command line, so it gets a private file that leads here.
        with TemporaryDirectory(prefix="ictlens-") as folder:
            if browser:
                opener = Path(folder, "explorer.html")
                opener.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={self.url}">')
                threading.Thread(target=webbrowser.open, args=[opener.as_uri()], daemon=True).start()
            with suppress(KeyboardInterrupt):
                asyncio.run(self.serve(session))

    async def serve(self, session: Session) -> None:
        """Serve until cancelled."""
        index, start = ((bundle.PAGE / name).read_text(encoding="utf-8") for name in ("index.html", "standalone.js"))
        routes: list[Any] = [
            ("/", _File, {"text": index, "kind": "text/html"}),
            (r"/standalone\.js", _File, {"text": start, "kind": "text/javascript"}),
            (r"/explorer\.js", _File, {"text": bundle.script(), "kind": "text/javascript"}),
            (r"/explorer\.css", _File, {"text": bundle.style(), "kind": "text/css"}),
            ("/socket", _Socket, {"session": session, "token": self._token, "sockets": (sockets := set[_Socket]())}),
        ]
        # Requests are not logged, since the socket's holds the token.
        server = HTTPServer(Application(routes, log_function=lambda _: None), max_body_size=1024)
        server.add_sockets(self._sockets)
        try:
            await asyncio.Event().wait()
        finally:
            session.close()
            server.stop()
            for each in list(sockets):
                each.close()
