"""Whether every call that suited an old signature still means the same."""

import inspect
from inspect import Parameter, Signature

_ASYNC = "async "
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_LITERAL = (bool, int, float, str, type(None))


def describe(function: object) -> str:
    """Such as `(pod, unit=1024, *, clock=...)`. Empty for a class with a built-in constructor."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ""
    plain = [Parameter(p.name, p.kind, default=_literal(p.default)) for p in parameters]
    text = str(Signature(plain)).replace("=Ellipsis", "=...")
    return _ASYNC * inspect.iscoroutinefunction(function) + text


def _literal(default: object) -> object:
    return default if default is Parameter.empty or type(default) in _LITERAL else ...


def problem(frozen: str, function: object) -> str | None:
    if not callable(function):
        return "can no longer be called"
    is_compatible = (
        frozen.startswith(_ASYNC) == inspect.iscoroutinefunction(function)
        and describe(function)
        and _accepts_every_call(_parse(frozen), inspect.signature(function))
    )
    return None if is_compatible else f"took {frozen} and takes {describe(function)}"


def _parse(frozen: str) -> Signature:
    return inspect.signature(eval(f"lambda {frozen.removeprefix(_ASYNC)[1:-1]}: None"))


def _accepts_every_call(old: Signature, new: Signature) -> bool:
    """Tries the extremes: all by position, all by name, and each with the least that was needed."""
    kinds = {p.kind for p in new.parameters.values()}
    for p in old.parameters.values():
        if p.kind not in (*_POSITIONAL, *_NAMED) and p.kind not in kinds:
            return False  # *args or **kwargs is gone
        successor = new.parameters.get(p.name)
        if successor and p.default not in (Parameter.empty, ...) and successor.default != p.default:
            return False
    given = [p for p in old.parameters.values() if p.kind in (*_POSITIONAL, *_NAMED)]
    needed = [p for p in given if p.default is Parameter.empty]
    for passed in (given, needed):
        for by_position in (_POSITIONAL, (Parameter.POSITIONAL_ONLY,)):
            positional = [p for p in passed if p.kind in by_position]
            named = {p.name: p for p in passed if p.kind not in by_position}
            try:
                arrived = new.bind(*positional, **named).arguments
            except TypeError:
                return False
            for name, p in arrived.items():
                if isinstance(p, Parameter) and p.kind in _NAMED and p.name != name:
                    return False  # it has arrived in another parameter's place
    return True
