"""`make demo`, shortened."""

import os
import re
import subprocess
import sys
from pathlib import Path

from vcuda.simulator.node import Simulator


def play(*flags: str, **variables: str) -> str:
    command = [sys.executable, "-m", "manager.demo", "--seconds=1.5", *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return " ".join(done.stdout.split())


def test_the_demo_places_three_tenants_and_refuses_one_its_memory() -> None:
    output = play("--simulate")
    assert "Using a simulated card" in output
    assert re.findall(r"gets (\d+)% of card 0", output) == ["20", "30", "50"]
    assert "latecomer must wait: no card has 10% core" in output
    assert re.search(r"notebook \w+ [\d.]+ / 20 \S+ 1.29 GiB / 3 GiB \S+ 1 ", output), output
    assert "Refused: container notebook asked for 3 GiB with 1.29 GiB of 3 GiB" in output
    assert "By the card's own count" in output


def test_the_demo_takes_the_card_that_the_loader_finds(tmp_path: Path) -> None:
    output = play(**Simulator.create(tmp_path, "8GiB,24GiB").environment())
    assert "Using a real card: Simulated GPU, 23.75 GiB" in output
    assert "training gets 50% of card 1" in output
