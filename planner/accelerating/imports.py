"""Waits for a library's import, so that a program pays only for the libraries that it uses."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any


class _Finder(threading.local):
    def __init__(self, names: Container[str], then: Callable[[str], None]) -> None:
        self._names, self._then, self._is_searching = names, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec, self._then)
        return spec


class _Loader:
    """Leaves the module with its own loader."""

    def __init__(self, spec: Any, then: Callable[[str], None]) -> None:
        self._spec, self._loader, self._then = spec, spec.loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._then(self._spec.name)


@contextmanager
def after_import(names: Container[str], then: Callable[[str], None]) -> Iterator[None]:
    """Within the block, an import of one of these calls `then(name)` before it returns."""
    sys.meta_path.insert(0, finder := _Finder(names, then))
    try:
        yield
    finally:
        if finder in (sys.meta_path or ()):  # It is None if the interpreter ends within the block.
            sys.meta_path.remove(finder)
