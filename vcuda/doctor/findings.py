"""What a check can say."""

from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    OK = "ok"
    WARNING = "warning"
    UNKNOWN = "unknown"
    FAILED = "FAILED"


class Finding(NamedTuple):
    verdict: Verdict
    text: str
    fix: str = ""


def ok(text: str) -> Finding:
    return Finding(Verdict.OK, text)


def warning(text: str, fix: str) -> Finding:
    return Finding(Verdict.WARNING, text, fix)


def unknown(text: str, fix: str) -> Finding:
    return Finding(Verdict.UNKNOWN, text, fix)


def failed(text: str, fix: str) -> Finding:
    return Finding(Verdict.FAILED, text, fix)
