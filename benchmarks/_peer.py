"""Who limits the tenants of a benchmark: vcuda, nobody, its last release, or a peer's library."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass

from tests import released
from tests.native.rig import Guest, Node
from vcuda.common.libraries import INTERPOSER
from vcuda.common.sizes import GIB, MIB

HAMI_VARIABLES = (
    "CUDA_DEVICE_SM_LIMIT={core}",
    "CUDA_DEVICE_MEMORY_LIMIT={mib}m",
    "CUDA_DEVICE_MEMORY_SHARED_CACHE={file}",
    "GPU_CORE_UTILIZATION_POLICY=force",
    "LIBCUDA_LOG_LEVEL=0",
)


@dataclass(frozen=True)
class Limiter:
    name: str
    library: str = ""
    variables: Sequence[str] = ()
    reads_quota: bool = False

    def guest(
        self,
        node: Node,
        core: int,
        limit: int | None = None,
        cards: Sequence[int] = (0,),
        memory: int = 4 * GIB,
    ) -> Guest:
        if self.reads_quota:
            guest = node.tenant(core, memory, limit, cards)
            guest.variables["LD_PRELOAD"] = self.library
            return guest
        file = node.directory / f"peer-{next(node.numbers)}"
        filled = (v.format(core=core, mib=memory // MIB, file=file) for v in self.variables)
        variables = dict(variable.split("=", 1) for variable in filled)
        return Guest(node, {**variables, "LD_PRELOAD": self.library})


VCUDA = Limiter("vcuda", str(INTERPOSER), reads_quota=True)
NOBODY = Limiter("no limiter")


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--released", action="store_true", help="measure the last release too")
    parser.add_argument(
        "--peer",
        default=os.environ.get("PEER"),
        metavar="LIBRARY",
        help="another interposer to measure too (default: $PEER)",
    )
    parser.add_argument(
        "--peer-variable",
        action="append",
        metavar="NAME=VALUE",
        help="how it is told its limits, with {core}, {mib} and {file} (default: as HAMi-core is)",
    )


def limiters(arguments: argparse.Namespace) -> list[Limiter]:
    chosen = [VCUDA, NOBODY]
    if arguments.released:
        released.build()
        chosen.append(Limiter("released", str(released.interposer()), reads_quota=True))
    if not arguments.peer:
        print("No peer is measured: set PEER to the path of its library.")
        return chosen
    if not os.access(arguments.peer, os.R_OK):
        raise SystemExit(f"cannot read {arguments.peer}: give the path of the peer's library")
    return [*chosen, Limiter("peer", arguments.peer, arguments.peer_variable or HAMI_VARIABLES)]
