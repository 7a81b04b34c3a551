"""Runs a replica behind its listeners until a signal ends it."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from aiohttp import web

from admission.replica import Replica
from admission.server import Routes
from admission.tls import Certificate
from vcuda import __version__
from vcuda.errors import UserError

SHUTDOWN_SECONDS = 5
CERTIFICATE_SECONDS = 5
BACKLOG = 1024

log = logging.getLogger(__name__)


class Address(NamedTuple):
    host: str | None  # None for every interface
    port: int
    setting: str  # the flag or variable that chose it

    @classmethod
    def parse(cls, text: str, setting: str) -> "Address":
        host, colon, port = text.rpartition(":")
        if not (colon and is_port(port)):
            raise UserError(f"{setting} is {text!r}; give HOST:PORT, such as 127.0.0.1:3456")
        return cls(host.strip("[]") or None, int(port), setting)


def is_port(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 1 << 16


class Listener(NamedTuple):
    name: str
    address: Address
    make_app: Callable[[Routes], web.Application]
    certificate: Certificate | None = None


async def serve(replica: Replica, listeners: Sequence[Listener]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with AsyncExitStack() as running:
        running.callback(replica.stop)
        routes = Routes(replica)
        for listener in listeners:
            await _listen(listener, routes, running)
        replica.start()
        while not stopping.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), CERTIFICATE_SECONDS)
            for listener in listeners:
                if listener.certificate:
                    listener.certificate.refresh()


async def _listen(listener: Listener, routes: Routes, running: AsyncExitStack) -> None:
    name, (host, port, setting), make_app, certificate = listener
    runner = web.AppRunner(
        make_app(routes), access_log=None, auto_decompress=False, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    running.push_async_callback(runner.cleanup)
    tls = certificate.context if certificate else None
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=BACKLOG).start()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {host or ''}:{port}: {error}; free it, or choose another {setting}"
        ) from error
    log.info("gpu-admission %s: %s listens on %s:%d", __version__, name, *runner.addresses[0][:2])
