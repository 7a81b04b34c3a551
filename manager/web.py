"""The HTTP port: metrics and probes."""

import contextlib
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from vcuda.common.errors import UserError, printable

MAX_CLIENTS = 64  # at once; a newcomer displaces the oldest
CLIENT_SECONDS = 5


class Reply(NamedTuple):
    body: bytes
    status: int = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


def verdict(problems: list[str]) -> Reply:
    """A probe's answer: `ok`, or 503 and one problem a line."""
    text = "".join(f"{printable(problem)}\n" for problem in problems or ["ok"])
    return Reply(text.encode(), HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK)


class WebServer(ThreadingHTTPServer):
    request_queue_size = MAX_CLIENTS

    def __init__(self, address: str, port: int, routes: Mapping[str, Callable[[], Reply]]) -> None:
        self.routes = routes
        self._clients: list[socket.socket] = []
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            super().__init__((address, port), _Handler)
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"cannot listen on {address}:{port} ({error}); "
                "stop what holds it, or set --query-addr and --query-port"
            ) from None

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's would wait for a name look-up

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(60,), name="web", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Idle connections must not use up our threads, nor lock the kubelet's probes out."""
        self._clients = [client for client in self._clients if client.fileno() >= 0] + [request]
        if len(self._clients) > MAX_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that went away is no news
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = CLIENT_SECONDS

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        known = f"try {', '.join(self.server.routes)}\n"
        reply = route() if route else Reply(known.encode(), HTTPStatus.NOT_FOUND)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
