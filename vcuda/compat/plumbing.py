"""Watches, versioned JSON, and what the other adapters are made with."""

from collections.abc import Callable
from typing import Any

from vcuda.common.versions import read_versioned
from vcuda.kube import Informer, Store
from vcuda.kube.watch import T


def with_keywords(function: Callable[..., Any], **new_by_old: str) -> Callable[..., Any]:
    """The function, taking some parameters by their former names."""

    def adapter(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_by_old.get(key, key): kwargs[key] for key in kwargs})

    return adapter


def same_as(name: str) -> Any:
    """An attribute that stands for a renamed one."""
    return property(lambda self: getattr(self, name), lambda self, to: setattr(self, name, to))


def decode_versioned(
    what: str, text: str | bytes, kind: type[Any], version: int, fix_if_damaged: str = ""
) -> Any:
    return read_versioned(what, text, {version: kind}, fix_if_damaged)


Mirror = Store


class Watcher(Informer[T]):
    __init__ = with_keywords(Informer.__init__, mirror="store")
