"""Each framework gives the same results under a quota as without.

FRAMEWORKS names the Python that has them. A rehearsal computes on the CPU, since the simulated card
runs no kernel: it checks the programs and this harness, not the library.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vcuda.sizes import MIB
from vcuda.tenants import TENANT_VARIABLE, Tenant

PYTHON = os.environ.get("FRAMEWORKS") or sys.executable
PATIENCE = 120
ON_THE_CPU = {"DEVICE": "cpu", "JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1"}


def output_of(command, environment):
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "vcuda:" not in done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("package", "program"),
    [
        ("torch", "with_torch.py training"),
        ("torch", "with_torch.py compiled"),
        ("torch", "with_torch.py graphs"),
        ("torch", "with_torch.py workers"),
        ("jax", "with_jax.py"),
        ("cupy", "with_cupy.py"),
        ("triton", "with_triton.py"),
    ],
)
def test_the_results_are_the_same_under_a_quota(bench, simulated, package, program):
    if subprocess.call(
        [PYTHON, "-c", f"import importlib.util as u; exit(not u.find_spec({package!r}))"]
    ):
        pytest.skip(f"{PYTHON} has no {package}")
    if simulated and program.endswith(("graphs", "cupy.py")):
        pytest.skip("it cannot run on the CPU")
    file, *words = program.split()
    command = [PYTHON, Path(__file__).with_name("frameworks") / file, *words]
    device = {**ON_THE_CPU, "CUDA_VISIBLE_DEVICES": ""} if simulated else {"DEVICE": "cuda"}
    limited = bench.environment(50)
    ours, bare = (
        json.loads(output_of(command, environment | device).splitlines()[-1])
        for environment in (limited, bench.environment(None))
    )
    assert ours["results"] == pytest.approx(bare["results"], rel=1e-4)
    if not simulated:
        assert ours["total"] <= bench.cap < bare["total"]
        assert Tenant(Path(limited[TENANT_VARIABLE])).usage()[0].busy_ns > 0


def test_nvidia_smi_runs_under_a_quota(bench, simulated, figures):
    if simulated or not shutil.which("nvidia-smi"):
        pytest.skip("needs nvidia-smi, and a real card for it to run on")
    query = ["nvidia-smi", "--format=csv,noheader,nounits", f"--id={bench.card}"]
    ours, bare = (
        output_of([*query, "--query-gpu=uuid,name,memory.total"], bench.environment(core)).split(
            ","
        )
        for core in (50, None)
    )
    figures["nvidia-smi shows the cap"] = int(ours[2]) == bench.cap // MIB
    assert ours[:2] == bare[:2]
    assert "MiB" in output_of(["nvidia-smi"], bench.environment(50))
