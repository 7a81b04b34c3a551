"""From the API server's JSON to objects, so that one odd object costs only its own odd fields.

Nearly every reply decodes in one call. The rest of this module runs only after that has failed.
"""

import json
import re
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from vcuda.kube.objects import Object
from vcuda.kube.unreadable import report

T = TypeVar("T")

KEPT_DEPTH = 32  # we read nothing this deep
MAX_DEPTH = 20_000  # the API server accepts 10,000 levels, and stores them in `managedFields`

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)
_NULL = msgspec.Raw(b"null")
_FAILURES = (msgspec.DecodeError, UnicodeError, RecursionError)


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    """A field that does not fit its type is left out, and named in its object's `lost_fields`.

    Raises msgspec.DecodeError if the data is not JSON, or is no `kind` apart from such fields.
    """
    try:
        return msgspec.json.decode(data, type=kind)
    except _FAILURES:
        value: T = _salvage(msgspec.Raw(tamed(bytes(data))), kind, "", None)
        return value


def tamed(data: bytes) -> bytes:
    """The same JSON, less what msgspec cannot even skip: deep nesting, and text that is not UTF-8.

    Whatever lies deeper than KEPT_DEPTH becomes null. Raises msgspec.DecodeError.
    """
    kept, depth, position = [], 0, 0
    for token in _TOKEN.finditer(data):
        text = token[0]
        was_shallow = depth <= KEPT_DEPTH
        depth += (text in (b"[", b"{")) - (text in (b"]", b"}"))
        if depth > MAX_DEPTH:
            raise msgspec.DecodeError(f"it is nested too deeply; the limit is {MAX_DEPTH} levels")
        if was_shallow:
            kept.append(data[position : token.start()])
            kept.append(_utf8(text) if depth <= KEPT_DEPTH else b"null")
        position = token.end()
    return b"".join([*kept, data[position:]])


def _utf8(token: bytes) -> bytes:
    if token.isascii() and b"\\u" not in token:
        return token
    try:
        text = json.loads(token.decode(errors="replace"))
    except ValueError:
        return token  # not JSON at all, as the decoder will say
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")


def _salvage(raw: msgspec.Raw, kind: Any, path: str, lost: list[str] | None) -> Any:
    """`lost` collects the fields of the enclosing object. Outside any object it is None."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError:
        origin = get_origin(kind) or kind
        if origin is list:
            items = dict(enumerate(msgspec.json.decode(raw, type=list[msgspec.Raw])))
            kinds: dict[Any, Any] = dict.fromkeys(items, get_args(kind)[0])
            return list(_members(items, kinds, path, lost).values())
        if origin is dict:
            members = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
            return _members(members, dict.fromkeys(members, get_args(kind)[1]), path, lost)
        if get_args(kind)[1:] == (type(None),):  # an optional value that is not null
            return _salvage(raw, get_args(kind)[0], path, lost)
        if isinstance(origin, type) and issubclass(origin, Object):
            return _salvage_object(raw, kind)
        if isinstance(origin, type) and issubclass(origin, msgspec.Struct):
            return origin(**_fields(raw, kind, path, lost))
        raise


def _salvage_object(raw: msgspec.Raw, kind: type[Object]) -> Object:
    lost: list[str] = []
    found = kind(**_fields(raw, kind, "", lost))
    if lost:
        found.lost_fields = tuple(lost)
        report(found, f"is read without {', '.join(lost)}, which cannot be decoded")
    return found


def _fields(raw: msgspec.Raw, kind: Any, path: str, lost: list[str] | None) -> dict[str, Any]:
    members = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
    fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
    values = _members(members, {key: field.type for key, field in fields.items()}, path, lost)
    if missing := [key for key, field in fields.items() if field.required and key not in values]:
        raise msgspec.ValidationError(f"Object missing required field `{missing[0]}`")
    return {fields[key].name: value for key, value in values.items()}


def _members(
    members: dict[Any, msgspec.Raw], kinds: dict[Any, Any], path: str, lost: list[str] | None
) -> dict[Any, Any]:
    values = {}
    for key, raw in members.items():
        if key in kinds and raw != _NULL:  # as in Go, null means absent
            try:
                values[key] = _salvage(raw, kinds[key], f"{path}{key}.", lost)
            except msgspec.ValidationError:
                if lost is None:
                    raise
                lost.append(f"{path}{key}")
    return values
