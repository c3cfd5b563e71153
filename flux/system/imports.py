"""Putting off flux's own imports, and acting once another library has been imported."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


@functools.cache
def imports_in(module: str) -> dict[str, Callable[[], Any]]:
    """Return a function for each name that ``module`` would import, which imports that alone."""
    loader: Any = importlib.util.find_spec(module).loader  # type: ignore[union-attr]
    found: dict[str, Callable[[], Any]] = {}
    for statement in ast.walk(ast.parse(loader.get_source(module) or "")):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            origin = getattr(statement, "module", None)
            for alias in statement.names:
                found[alias.asname or alias.name] = functools.partial(_imported, origin, alias.name)
    return found


def _imported(origin: str | None, name: str) -> Any:
    module = importlib.import_module(origin or name)
    return getattr(module, name) if origin else module


def when_imported(actions: Mapping[str, Action]) -> None:
    """Call each action with the module of that name: now if it is loaded, or else as it loads."""
    sys.meta_path.insert(0, _Watcher(actions))
    for name, action in actions.items():
        if sys.modules.get(name) is not None:
            action(sys.modules[name])


class _Watcher:
    """A finder that leaves the finding to the others."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions = actions

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        others = (
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        )
        spec = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
