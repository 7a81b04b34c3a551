"""The HTTP routes, and TLS."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from admission.metrics import Metrics
from admission.protocol import MAX_BODY, MalformedError, filter_error
from admission.replica import Replica
from vcuda import __version__
from vcuda.errors import UserError
from vcuda.sizes import format_size

Handler = Callable[[web.Request], Awaitable[web.Response]]

THREADS = 8  # for each verb, so that slow binds cannot hold up filtering
READ_SECONDS = 30

log = logging.getLogger(__name__)


class Verb(NamedTuple):
    answer: Callable[[bytes], object]
    # kube-scheduler discards the body of any reply but 200. The replies of prioritize and preempt
    # have no Error field, so only a status can fail those.
    has_error_field: bool


class _RefusedError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def make_app(replica: Replica, *, require_client_certificate: bool = False) -> web.Application:
    extender, metrics = replica.extender, Metrics(replica)
    verbs = {
        "predicates": Verb(extender.predicates, has_error_field=True),
        "filter": Verb(extender.filter, has_error_field=True),
        "bind": Verb(extender.bind, has_error_field=True),
        "prioritize": Verb(extender.prioritize, has_error_field=False),
        "preempt": Verb(extender.preempt, has_error_field=False),
    }

    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        if replica.ready:
            return web.Response(text="ok")
        return web.Response(text="reading the cluster", status=HTTPStatus.SERVICE_UNAVAILABLE)

    async def version(_: web.Request) -> web.Response:
        return web.Response(text=__version__)

    async def scrape(_: web.Request) -> web.Response:
        text = await asyncio.to_thread(generate_latest, metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(client_max_size=MAX_BODY)
    for name, verb in verbs.items():
        handler = _handler(name, verb, metrics, require_client_certificate)
        app.router.add_post(f"/scheduler/{name}", handler)
    app.router.add_get("/healthz", healthz)
    app.router.add_get("/readyz", readyz)
    app.router.add_get("/version", version)
    app.router.add_get("/metrics", scrape)
    return app


def _handler(name: str, verb: Verb, metrics: Metrics, require_certificate: bool) -> Handler:
    threads = ThreadPoolExecutor(THREADS, thread_name_prefix=name)
    seconds, errors = metrics.seconds.labels(name), metrics.errors.labels(name)

    def failure(status: HTTPStatus, error: object) -> tuple[HTTPStatus, object]:
        errors.inc()
        log.info("%s: %s", name, error)
        filtering = name in ("filter", "predicates")
        return status, filter_error(str(error)) if filtering else {"Error": str(error)}

    async def answer(request: web.Request) -> tuple[HTTPStatus, object]:
        try:
            if require_certificate and not request.get_extra_info("peercert"):
                raise _RefusedError(
                    HTTPStatus.FORBIDDEN, "no client certificate; set the extender's tlsConfig"
                )
            body = await _read(request)
            loop = asyncio.get_running_loop()
            return HTTPStatus.OK, await loop.run_in_executor(threads, verb.answer, body)
        except _RefusedError as error:
            return failure(error.status, error)
        except UserError as error:
            if verb.has_error_field:
                return failure(HTTPStatus.OK, error)
            if isinstance(error, MalformedError):
                return failure(HTTPStatus.BAD_REQUEST, error)
            return failure(HTTPStatus.SERVICE_UNAVAILABLE, error)
        except Exception:
            log.exception("%s failed", name)
            return failure(HTTPStatus.INTERNAL_SERVER_ERROR, "internal error; see the log")

    async def handle(request: web.Request) -> web.Response:
        started = time.perf_counter()
        status, reply = await answer(request)
        body = msgspec.json.encode(reply)
        seconds.observe(time.perf_counter() - started)
        return web.Response(status=status, body=body, content_type="application/json")

    return handle


async def _read(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY:
            async with asyncio.timeout(READ_SECONDS):
                return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except (TimeoutError, ConnectionError, web.RequestPayloadError) as error:
        message = f"the body did not arrive whole within {READ_SECONDS} seconds; send it again"
        raise _RefusedError(HTTPStatus.REQUEST_TIMEOUT, message) from error
    raise _RefusedError(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"the body is larger than {format_size(MAX_BODY)}; set nodeCacheCapable: true",
    )


def tls_context(certificate: str | None, key: str | None, ca: str | None) -> ssl.SSLContext | None:
    if not (certificate or key or ca):
        return None
    if not (certificate and key):
        raise UserError("TLS needs both --tls-cert-file and --tls-private-key-file; add the other")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    loading = f"{certificate} with {key}"
    try:
        context.load_cert_chain(certificate, key, password="")
        if ca:
            loading = ca
            context.load_verify_locations(ca)
            context.verify_mode = ssl.CERT_OPTIONAL  # probes have none; the verbs insist
    except OSError as error:
        raise UserError(
            f"cannot load {loading}: {error.strerror}; give matching PEM files with no passphrase"
        ) from error
    return context
