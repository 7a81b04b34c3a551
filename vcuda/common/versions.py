"""JSON that we store has a version, and a reader for each version that was ever released."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from vcuda.common.errors import FormatError, check_version

T = TypeVar("T")


class Versioned(msgspec.Struct):
    version: int


def read_versioned(
    what: str, text: str | bytes, kinds: Mapping[int, type[T]], fix_if_damaged: str = ""
) -> T:
    """A JSON object, as the struct that `kinds` gives for its version. Raises FormatError.

    The version is read first, since a newer one may have any shape. Unknown keys are ignored, so
    a format can gain keys without a new version.
    """
    try:
        version = msgspec.json.decode(text, type=Versioned).version
        check_version(what, version, max(kinds), oldest=min(kinds))
        return msgspec.json.decode(text, type=kinds[version])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"{what} is damaged ({error})", fix_if_damaged) from None
