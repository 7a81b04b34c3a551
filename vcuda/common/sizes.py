"""Amounts of memory as people write and read them."""

import re
from fractions import Fraction

from vcuda.common.errors import UserError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40
LARGEST_SIZE = 1024 * TIB

_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?) ?(?:([KMGT])(i?)B?|B)", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `7.5GiB`, `512Mi` or `8GB`. As in Kubernetes, a unit without `i` is decimal."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise UserError(f"{text[:40]!r} is not a size: give a number and a unit, such as 7.5GiB")
    number, prefix, binary = match.groups()
    unit = 1
    if prefix:
        unit = _UNITS[prefix.upper()] if binary else 1000 ** (1 + "KMGT".index(prefix.upper()))
    size = int(Fraction(number) * unit)
    if not 0 < size <= LARGEST_SIZE:
        raise UserError(f"the size {text!r} is out of range: give between 1B and 1024TiB")
    return size


def format_size(size: int) -> str:
    """`7.5 GiB`, `256 MiB`: the largest binary unit, with at most two decimals."""
    for prefix, unit in reversed(_UNITS.items()):
        if abs(size) >= unit:
            return f"{size / unit:.2f}".rstrip("0").rstrip(".") + f" {prefix}iB"
    return f"{size} B"
