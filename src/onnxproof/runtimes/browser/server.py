"""The page's server, on loopback. It has only the files that it was given, under a path that only the page learns."""

import os
import secrets
import shutil
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from queue import SimpleQueue
from socketserver import ThreadingTCPServer

HOST = "127.0.0.1"
_TYPES = {".html": "text/html", ".mjs": "text/javascript", ".wasm": "application/wasm"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self' blob:; script-src 'self' blob: 'unsafe-eval'",
    # WebAssembly gets threads only in a page that is isolated.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}
_CHUNK = 1 << 20


class PageServer(ThreadingTCPServer):
    """The page posts each of its `replies`, and gets the next of the `commands` in return. None says that it is gone.

    `entrance` stands in Chromium's command line, which other users can read, so it opens only once.
    """

    daemon_threads = True

    def __init__(self, files: dict[str, Path]) -> None:
        super().__init__((HOST, 0), _Handler)
        self.files = files
        self.commands: SimpleQueue[bytes | None] = SimpleQueue()
        self.replies: SimpleQueue[bytes | None] = SimpleQueue()
        self.root, ticket = f"/{secrets.token_urlsafe()}/", f"/{secrets.token_urlsafe()}"
        self.tickets = {ticket: self.root + "page.html"}
        self.entrance = f"http://{HOST}:{self.server_address[1]}{ticket}"
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.commands.put(None)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if page := self.server.tickets.pop(self.path, None):
            self._begin(HTTPStatus.SEE_OTHER, 0, Location=page)
        elif path := self.server.files.get(self._name):
            with path.open("rb") as file:
                kind = _TYPES.get(Path(self._name).suffix, "application/octet-stream")
                self._begin(HTTPStatus.OK, os.fstat(file.fileno()).st_size, **{"Content-Type": kind})
                shutil.copyfileobj(file, self.wfile, _CHUNK)
        elif self._name == "lifeline":
            # Chromium outlives a page that crashes, and only closes its connections.
            with suppress(OSError):
                self.connection.recv(1, socket.MSG_PEEK)
            self.server.replies.put(None)
            self.close_connection = True
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if self._name != "exchange":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        size = int(self.headers["Content-Length"])
        reply = self.rfile.read(size)
        self.server.replies.put(reply if len(reply) == size else None)
        if (command := self.server.commands.get()) is None:
            self.close_connection = True
        else:
            self._begin(HTTPStatus.OK, len(command))
            self.wfile.write(command)

    def log_message(self, format: str, *arguments: object) -> None:
        """Requests are not logged."""

    @property
    def _name(self) -> str:
        return self.path.removeprefix(self.server.root) if self.path.startswith(self.server.root) else ""

    def _begin(self, status: HTTPStatus, size: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in (_HEADERS | headers | {"Content-Length": str(size)}).items():
            self.send_header(name, value)
        self.end_headers()
