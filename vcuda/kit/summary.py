"""A report as text."""

from typing import Any

from vcuda.common.errors import printable
from vcuda.kit.assumptions import ASSUMPTIONS

_VERDICTS = {True: "yes", False: "NO", None: "-"}
_LONGEST_NOTE = 160


def heading(machine: dict[str, Any]) -> str:
    kind = "simulated" if machine["simulated"] else "measured"
    text = f"{machine['card']}, driver {machine['driver']}: every figure is {kind}."
    if machine["other_processes"]:
        text += " Other processes are using the card, which spoils timings."
    return text


def step_line(name: str, step: dict[str, Any]) -> str:
    note = printable(step["note"][:_LONGEST_NOTE])
    return f"{name:<31} {step['status']:<9} {step['seconds']:>5.1f} s  {note}".rstrip()


def render(machine: dict[str, Any], steps: dict[str, dict[str, Any]]) -> str:
    """Each assumption beside what the card said, then the steps that went wrong."""
    figures = {name: step["figures"] for name, step in steps.items()}
    width = max(len(assumption.text) for assumption in ASSUMPTIONS)
    lines = [heading(machine), f"{'WE ASSUME':<{width}}  HOLDS  THE CARD SAID"]
    for assumption in ASSUMPTIONS:
        holds, said = assumption.judge(figures)
        lines.append(f"{assumption.text:<{width}}  {_VERDICTS[holds]:<5}  {printable(said)}")
    wrong = [name for name, step in steps.items() if step["status"] not in ("done", "skipped")]
    if wrong:
        lines += ["", "These steps did not finish, and log.txt may say why:"]
        lines += [step_line(name, steps[name]) for name in wrong]
    return "\n".join(lines)
