"""Everything that we store or send has a version, and one that is unknown is refused by name."""

from typing import TypeVar

import msgspec

from vcuda.errors import FormatError, UnknownVersionError, check_version

__all__ = ["FormatError", "UnknownVersionError", "Versioned", "check_version", "decode_versioned"]

T = TypeVar("T")


class Versioned(msgspec.Struct):
    version: int


def decode_versioned(
    what: str, text: str | bytes, kind: type[T], version: int, fix_if_damaged: str = ""
) -> T:
    """A JSON object. Its version is read first, since a newer one may have any shape."""
    try:
        check_version(what, msgspec.json.decode(text, type=Versioned).version, version)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"{what} is damaged ({error})", fix_if_damaged) from None
