"""Names that earlier releases offered. Nothing else in vcuda uses them, so a reader can skip this.

homes.py says where each released module's names are now. The other modules adapt what has changed
shape. None of them is loaded until a program asks for an old name.
"""

import importlib
import sys
from collections.abc import Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from vcuda.compat.homes import HOMES, STILL_THERE


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in HOMES:
            return None
        spec = PathFinder.find_spec(name, path) if name in STILL_THERE else None
        if spec and spec.loader:
            spec.loader.create_module = self.create_module  # type: ignore[method-assign]
        elif len(HOMES[name]) == 1:
            importlib.import_module(HOMES[name][0])  # now, before another thread can see a stand-in
        is_package = any(other.startswith(f"{name}.") for other in HOMES)
        return spec or ModuleSpec(name, self, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = lambda name: _look_up(module, name)
        vars(module)["__dir__"] = lambda: sorted({*vars(module), *_look_up(module, "__all__")})
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that only moved is the same object, so its constants can still be set."""
        if len(homes := HOMES[module.__name__]) == 1:
            sys.modules[module.__name__] = importlib.import_module(homes[0])


def _look_up(module: ModuleType, name: str) -> Any:
    # `from package import submodule` asks here first, and must not load an adapter.
    path = vars(module).get("__path__")
    is_submodule = path and PathFinder.find_spec(f"{module.__name__}.{name}", path)
    if name == "__all__":  # for `import *`
        names = (n for one in (module, *_homes(module)) for n in vars(one))
        return [n for n in names if not n.startswith("_")]
    if not name.startswith("_") and not is_submodule:
        for home in _homes(module):
            if name in vars(home):
                return vars(home)[name]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _homes(module: ModuleType) -> Iterator[ModuleType]:
    return map(importlib.import_module, HOMES[module.__name__])


def install() -> None:
    sys.meta_path.insert(0, _Finder())
