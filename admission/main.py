"""The command line of `gpu-admission`."""

import argparse
import asyncio
import logging
import signal
import ssl
import sys
from collections.abc import Sequence

from aiohttp import web

from admission.books import Books
from admission.replica import Replica
from admission.server import make_app, tls_context
from admission.simulate.command import simulate
from vcuda import __version__
from vcuda.errors import UserError, exit_on_user_error
from vcuda.flags import FlagParser, start_logging
from vcuda.kube import connect
from vcuda.placement import POLICY_NAMES

SHUTDOWN_SECONDS = 5

log = logging.getLogger(__name__)


def _parser() -> FlagParser:
    parser = FlagParser(
        "gpu-admission",
        "The scheduler extender: picks a node and cards for each GPU pod.",
        epilog="`gpu-admission simulate --help` describes the replay of traces.",
    )
    add = parser.add_argument
    add("--address", default="127.0.0.1:3456", metavar="HOST:PORT", help="default: %(default)s")
    add("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or the pod's own account")
    add("--master", metavar="URL", help="the API server, instead of the kubeconfig's")
    add("--policy", choices=POLICY_NAMES, default=POLICY_NAMES[0], help="default: %(default)s")
    parser.add_switch("--leader-elect", help="share a Lease; needed with several replicas")
    add("--lease-namespace", default="kube-system", metavar="NAME", help="default: %(default)s")
    add("--lease-name", default="gpu-admission", metavar="NAME", help="default: %(default)s")
    add("--tls-cert-file", metavar="FILE", help="serve HTTPS with this certificate")
    add("--tls-private-key-file", metavar="FILE", help="its key")
    add("--client-ca-file", metavar="FILE", help="answer only schedulers that this CA certifies")
    parser.add_logging_flags()
    parser.add_version(__version__)
    parser.ignore("--pprofAddress")
    return parser


@exit_on_user_error
def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["simulate"]:
        simulate(words[1:])
        return
    options = _parser().parse(words)
    start_logging(options.verbosity)
    tls = tls_context(options.tls_cert_file, options.tls_private_key_file, options.client_ca_file)
    host, port = _split_address(options.address)
    client = connect(options.kubeconfig, options.master)
    lease = (options.lease_namespace, options.lease_name) if options.leader_elect else None
    asyncio.run(_serve(Replica(client, Books(options.policy), lease), host, port, tls, options))


def _split_address(address: str) -> tuple[str | None, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise UserError(f"--address is {address!r}; give HOST:PORT, such as 127.0.0.1:3456")
    return host.strip("[]") or None, int(port)


async def _serve(
    replica: Replica,
    host: str | None,
    port: int,
    tls: ssl.SSLContext | None,
    options: argparse.Namespace,
) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    app = make_app(replica, require_client_certificate=bool(options.client_ca_file))
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, shutdown_timeout=SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, ssl_context=tls, backlog=1024).start()
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {options.address}: {error}; free it, or choose another --address"
        ) from error
    log.info("gpu-admission %s listens on %s:%d", __version__, *runner.addresses[0][:2])
    replica.start()
    await stopping.wait()
    await runner.cleanup()
    replica.stop()
