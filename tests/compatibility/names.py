"""The names that a program can import.

Each is checked by looking it up, so it may move or be renamed as long as an alias stays behind.
"""

import ast
import dis
import enum
import importlib
import inspect
import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import ParamSpec, TypeVar

from tests.compatibility import signatures

PACKAGES = ("admission", "manager", "native", "vcuda")
_SPECIAL = ("__version__", "__call__", "__enter__", "__exit__", "__iter__", "__len__")
_PLAIN_TYPES = (bytes, dict, float, frozenset, int, list, str, tuple, Path)

Facts = Iterator[tuple[str, str, str]]


def facts(root: Path, packages: tuple[str, ...] = PACKAGES) -> Iterator[tuple[str, Facts]]:
    for path in sorted(path for package in packages for path in (root / package).rglob("*.py")):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        yield module, _module_facts(module, path, root)


def _module_facts(module: str, path: Path, root: Path) -> Facts:
    """What it defines or lists in `__all__`. What it merely imports belongs to another."""
    loaded = importlib.import_module(module)
    assert Path(loaded.__file__) == path, f"{module} was imported from another checkout"
    defined = dict.fromkeys(filter(_is_public, _defined(ast.parse(path.read_text()))))
    if not defined:
        yield "__name__", "exists", ""
    for name in getattr(loaded, "__all__", ()):
        if name not in defined:
            yield name, "exists", ""
    for name in defined:
        value = getattr(loaded, name)
        if inspect.isclass(value) and value.__module__ == module:
            yield from _class_facts(name, value)
        elif inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            yield name, "call", signatures.describe(value)
        elif _is_identifier(value, root) and name != "__version__":
            yield name, "is", str(value)
        elif kinds := [kind for kind in _PLAIN_TYPES if isinstance(value, kind)]:
            yield name, "type", kinds[0].__name__
        elif not isinstance(value, logging.Logger | TypeVar | ParamSpec):
            yield name, "exists", ""


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in _SPECIAL


def _is_identifier(value: object, root: Path) -> bool:
    """A key, name or path that others rely on. Numbers may be tuned, and messages reworded."""
    if isinstance(value, Path):
        return not value.is_relative_to(root)
    return isinstance(value, str) and value.split() == [value]


def _defined(module: ast.Module) -> Iterator[str]:
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))


def _class_facts(name: str, kind: type) -> Facts:
    yield name, "class", " ".join(f"{b.__module__}:{b.__name__}" for b in _public_bases(kind))
    if issubclass(kind, enum.Enum):
        yield name, "members", " ".join(_enum_members(kind))
    elif not getattr(kind, "_is_protocol", False) and (call := signatures.describe(kind)):
        yield name, "call", call
    if fields := getattr(kind, "_fields", ()):
        yield name, "unpacks", " ".join(fields)
    methods = {m for m in vars(kind) if _is_public(m) and inspect.isroutine(getattr(kind, m))}
    others = _attributes(kind) - methods - {*fields, *getattr(kind, "__members__", ())}
    if others := sorted(filter(_is_public, others)):
        yield name, "has", " ".join(others)
    for method in sorted(methods.difference(fields, getattr(kind, "__struct_fields__", ()))):
        yield f"{name}.{method}", "call", signatures.describe(getattr(kind, method))


def _public_bases(kind: type) -> Iterator[type]:
    for base in kind.__bases__:
        if base.__name__.startswith("_"):
            yield from _public_bases(base)
        elif base is not object and base.__module__ != "typing":
            yield base


def _enum_members(kind: type[enum.Enum]) -> list[str]:
    return [f"{name}={one.value}".replace(" ", "_") for name, one in kind.__members__.items()]


def _attributes(kind: type) -> set[str]:
    """What the class itself declares, and what its methods set on `self`."""
    found = {*vars(kind), *inspect.get_annotations(kind)}
    for method in filter(inspect.isfunction, vars(kind).values()):
        for load, store in pairwise(dis.get_instructions(inspect.unwrap(method))):
            # From Python 3.13, one instruction may load two variables.
            loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
            if store.opname == "STORE_ATTR" and loaded[-1:] == ("self",):
                found.add(store.argval)
    return found


def _look_up(module: str, name: str) -> object:
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def problem(module: str, name: str, aspect: str, detail: str) -> str | None:
    try:
        value = _look_up(module, name)
        bases = [_look_up(*base.split(":")) for base in detail.split() if aspect == "class"]
    except (ImportError, AttributeError) as error:
        return f"is gone ({error})"
    if aspect in ("class", "members", "has") and not inspect.isclass(value):
        return "is no longer a class"
    match aspect:
        case "exists":
            return None
        case "call":
            return signatures.problem(detail, value)
        case "is":
            return None if str(value) == detail else f"was {detail} and is {value}"
        case "type":
            (kind,) = (kind for kind in _PLAIN_TYPES if kind.__name__ == detail)
            return None if isinstance(value, kind) else f"is no longer a {detail}"
        case "unpacks":
            is_same = getattr(value, "_fields", None) == tuple(detail.split())
            return None if is_same else f"no longer unpacks as {detail}"
        case "class":
            lost = [base.__name__ for base in bases if base not in value.__mro__]
        case "members":
            members = _enum_members(value) if issubclass(value, enum.Enum) else []
            lost = [member for member in detail.split() if member not in members]
        case "has":
            lost = sorted(set(detail.split()).difference(*map(_attributes, value.__mro__)))
    return f"has lost {', '.join(lost)}" if lost else None
