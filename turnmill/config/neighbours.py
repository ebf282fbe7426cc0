"""A user's file, and the modules and packages beside it that it imports: finding them, and running copies."""

import builtins
import importlib
import importlib.util
import posixpath
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from turnmill.config.reachable import imported_names
from turnmill.storage.files import Files


class CodeFile(NamedTuple):
    module: str  # as the user's code imports it
    path: str
    text: str

    @property
    def package(self) -> str:
        return self.module if self.path.endswith("/__init__.py") else self.module.rpartition(".")[0]


def with_neighbours(path: str) -> tuple[CodeFile, ...]:
    """The file comes first."""
    folder, name = posixpath.split(path)
    found: dict[str, CodeFile] = {}
    waiting = [(name.removesuffix(".py"), path)]
    while waiting:
        module, path = waiting.pop()
        if module not in found:
            try:
                found[module] = file = CodeFile(
                    module, path, importlib.util.decode_source(Files().read(path))
                )
                names = imported_names(file.text, file.package)
            except (SyntaxError, UnicodeError) as error:
                raise ValueError(f"{path} is not valid Python: {error}") from error
            waiting += _files_of(names, folder)
    return tuple(found.values())


def _files_of(modules: Sequence[str], folder: str) -> Iterator[tuple[str, str]]:
    for module in modules:
        if module.partition(".")[0] not in (*sys.stdlib_module_names, "turnmill"):
            stem = posixpath.join(folder, *module.split("."))
            if path := next(filter(Files().stat, (f"{stem}/__init__.py", f"{stem}.py")), None):
                yield module, path


class PrivatePackage:
    """Runs the copies as modules of a package of their own.

    So a user's `utils.py` neither hides an installed module nor is hidden by one, or by another step's.
    """

    def __init__(self, name: str, files: Sequence[CodeFile]) -> None:
        self._name, self._main = name, f"{name}.{files[0].module.replace('.', '_')}"
        self._files = {self._main: files[0]} | {f"{name}.{each.module}": each for each in files[1:]}
        self._neighbours = {each.module.partition(".")[0] for each in files[1:]}

    def run(self) -> ModuleType:
        """The module of the first file."""
        sys.meta_path.insert(0, self)
        return importlib.import_module(self._main)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self._files.get(name)
        if file is None and not any(each.startswith(f"{name}.") for each in self._files):
            return None
        return ModuleSpec(name, self, is_package=not file or file.package == file.module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := self._files.get(module.__name__):  # a folder need have no __init__.py
            vars(module).update(
                __file__=file.path, __builtins__=vars(builtins) | {"__import__": self._import}
            )
            exec(compile(file.text, file.path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._neighbours:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._name}.{top}"]
