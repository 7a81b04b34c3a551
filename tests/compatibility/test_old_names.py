"""How the released names are kept: out of the way, and without loading what is not asked for."""

import importlib
import os
import pickle
import subprocess
import sys

from tests.compatibility.surface import FROZEN, parse
from tests.fakes.objects import as_pod, pod


def python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options).strip()


def test_the_daemons_and_commands_load_no_adapter():
    code = (
        "import sys, admission.main, manager.main, manager.demo, vcuda.main, vcuda.kubectl.main;"
        "print(*sorted(name for name in sys.modules if name.startswith('vcuda.compat.')))"
    )
    assert python(code) == "vcuda.compat.homes"


def test_a_module_that_only_moved_is_the_same_object():
    import manager.driver.devices
    from manager.containers import devices

    assert manager.driver.devices is devices
    assert devices.__spec__.name == "manager.containers.devices"


def test_a_request_still_unpacks_with_the_count_in_its_core():
    from vcuda.dialects import read_request
    from vcuda.requests import Role

    containers, _, policy, *_ = read_request(as_pod(pod("p", 200, 4)))
    assert (containers, policy) == ((("main", 200, 2**30, Role.APP),), None)


def test_importing_everything_from_an_old_module_works():
    code = "from vcuda.requests import *; from vcuda.kube import *"
    assert python(f"{code}; print(WHOLE_CARD, Watcher.__name__)") == "100 Watcher"


def test_every_released_function_and_class_is_listed_and_can_be_pickled():
    for fact in parse(FROZEN.read_text()):
        if fact.kind == "import" and "." not in fact.name and not fact.name.startswith("_"):
            module = importlib.import_module(fact.section)
            assert fact.name in dir(module)
            if fact.aspect == "call":
                pickle.dumps(getattr(module, fact.name))


def test_a_users_own_packages_of_our_names_break_no_command(tmp_path):
    for name in ("native", "manager", "admission"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('not yours')")
    own = {"PYTHONPATH": str(tmp_path), "VCUDA_STATE_DIR": str(tmp_path / "state")}
    options = {"cwd": tmp_path, "env": os.environ | own}
    every_module = (
        "import importlib\n"
        "for name in ('doctor.command', 'kubectl.main', 'replay.command', 'selftest.command',"
        " 'top', 'kit.command', 'requests', 'pages'): importlib.import_module(f'vcuda.{name}')"
    )
    python(every_module, **options)
    command = [
        sys.executable,
        "-m",
        "vcuda.main",
        "run",
        "--simulate",
        "--core=50",
        "--memory=1GiB",
    ]
    workload = ["--", sys.executable, "-m", "vcuda.workload", "--seconds=0.1"]
    assert "kernels" in subprocess.check_output(command + workload, text=True, **options)
