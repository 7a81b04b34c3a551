"""`make chaos`. It runs inside the cluster that tests/e2e/run starts."""

import argparse
import json
import os
import sys
from pathlib import Path

from tests.e2e.chaos.run import chaos
from tests.e2e.chaos.stage import Stage
from tests.e2e.harness import Cluster

parser = argparse.ArgumentParser("make chaos", description="Give these in CHAOS='...'.")
parser.add_argument("--seed", type=int, default=1, help="default 1")
parser.add_argument("--pods", type=int, default=1000, help="default 1000")
parser.add_argument("--faults", type=int, default=100, help="default 100")
arguments = parser.parse_args()
if not 0 <= arguments.faults <= arguments.pods > 0:
    parser.error("give at least one pod, and no more faults than pods")
if "CLUSTER_INSIDE" not in os.environ:
    parser.error("there is no cluster here: run `make chaos`")

with Stage(Cluster(Path(os.environ["CLUSTER_INSIDE"]))) as stage:
    result = chaos(stage, arguments.seed, arguments.pods, arguments.faults)
print(json.dumps(result, indent=2))
sys.exit(bool(result["violations"]))
