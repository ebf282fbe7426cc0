"""Users' own functions as settings: finding their code, telling when it changes, and running it on workers.

A function is named as FILE:FUNCTION or MODULE:FUNCTION, or is given as it is. A file travels with the modules
beside it that it imports. Its checksum covers only the code that the function can reach.
"""

import ast
import builtins
import importlib
import importlib.util
import inspect
import posixpath
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import msgspec
import xxhash
from pydantic_core import core_schema

from turnmill.core.errors import UsageError
from turnmill.storage.files import Files, absolute


class CodeFile(NamedTuple):
    module: str  # as the user's code imports it
    path: str
    text: str

    @property
    def package(self) -> str:
        return self.module if self.path.endswith("/__init__.py") else self.module.rpartition(".")[0]


def with_neighbours(path: str) -> tuple[CodeFile, ...]:
    """The file at this path, and then the modules beside it that it imports, directly or not."""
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
    """Runs copies of a user's files as the modules of a package of their own.

    In that way a user's `utils.py` neither hides an installed module nor is hidden by another.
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


_loading = threading.Lock()


@dataclass(frozen=True)
class Function:
    """A user's function with its code, which so reaches every worker. One read from a dataset has no code."""

    name: str  # FILE:FUNCTION, without the folder
    checksum: str  # of the code that it can reach
    typed: str = field(default="", compare=False)  # as the config has it
    # Its own file, and then those beside it that this one imports.
    files: tuple[CodeFile, ...] = field(default=(), compare=False, repr=False)
    pickled: bytes = field(default=b"", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name}#{self.checksum}"

    @property
    def short_name(self) -> str:
        return self.name.rpartition(":")[2]

    def load(self) -> Callable[..., Any]:
        """The function itself. A process runs its file once."""
        with _loading:
            function: Callable[..., Any] = _loaded(self.name, self.files, self.pickled)
        return function

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            _validate, serialization=core_schema.to_string_ser_schema(when_used="json-unless-none")
        )


def describe_failure(error: BaseException) -> str:
    """An exception in a user's code, and the line that raised it."""
    lines, frame = [], error.__traceback__
    while frame:
        if frame.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in ("turnmill", "importlib"):
            lines.append(f" ({frame.tb_frame.f_code.co_filename}, line {frame.tb_lineno})")
        frame = frame.tb_next
    return f"{type(error).__name__}: {str(error)[:300]}{''.join(lines[:1])}"


def _validate(given: Any, info: core_schema.ValidationInfo) -> Function:
    context = info.context or {}
    if isinstance(given, Function):
        return given
    if callable(given):
        return _of_callable(given)
    if context.get("is_stored"):
        name, _, checksum = str(given).partition("#")
        return Function(name, checksum)
    place, _, name = str(given).rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError(f"should read FILE:FUNCTION, such as clean.py:tidy, not {given!r:.80}")
    return replace(_named(place, name, context.get("folder", "")), typed=given)


def _named(place: str, name: str, folder: str) -> Function:
    path = absolute(place if place.endswith(".py") else f"{place}.py", folder)
    if Files().stat(path):
        files = with_neighbours(path)
        function = Function(f"{posixpath.basename(path)}:{name}", _checksum(files, name), files=files)
        function.load()  # now, since a worker would find a mistake much later
        return function
    if place.endswith(".py"):
        raise ValueError(f"there is no file {path}. In a config, a relative path starts at the config file.")
    try:
        found = getattr(importlib.import_module(place), name)
    except Exception as error:
        raise ValueError(f"cannot import {name} from {place}: {describe_failure(error)}") from error
    return _of_callable(found)


def _of_callable(function: Callable[..., Any]) -> Function:
    """A callable's checksum also covers its bound values: a partial's arguments, a closure, or fields."""
    inner = function.func if isinstance(function, partial) else function
    inner = inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner)
    if hasattr(function, "get_source"):  # Beam's wrapper of a function that was given as text
        return Function(":function", _digest(function.get_source()), pickled=cloudpickle.dumps(function))
    name, path, checksum = inner.__name__.strip("<>"), "", ""
    with suppress(TypeError, OSError, ValueError):
        path = inspect.getfile(inner)
        if inner.__qualname__.isidentifier() and path.endswith(".py"):
            checksum = _checksum(with_neighbours(path), name)
        else:
            checksum = _digest(inspect.getsource(inner))
    if bound := _bound_values(function):
        checksum = _digest(checksum + bound)
    return Function(f"{posixpath.basename(path)}:{name}", checksum, pickled=cloudpickle.dumps(function))


def _bound_values(function: Any) -> str:
    if isinstance(function, partial):
        values = [function.args, function.keywords]
    elif inspect.isfunction(function):
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    else:
        values = [getattr(getattr(function, "__self__", function), "__dict__", {})]
    with suppress(TypeError, RecursionError):
        plain = msgspec.json.encode(
            values, order="sorted", enc_hook=lambda each: getattr(each, "pattern", None)
        )
        return plain.decode() if values else ""
    return ""


def _checksum(files: tuple[CodeFile, ...], name: str) -> str:
    own = reachable_code(files[0].text, name)
    used = files[1:] if {*imported_names(own)} & {each.module for each in files} else ()
    return _digest("\n".join([own, *(each.text for each in used)]))


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


@cache
def _loaded(name: str, files: tuple[CodeFile, ...], pickled: bytes) -> Any:
    if pickled:
        return cloudpickle.loads(pickled)
    if not files:
        raise UsageError(f"The dataset was built with {name}. Give that in the config too.")
    path = files[0].path
    try:
        module = PrivatePackage(f"user_code_{_digest(repr(files))}", files).run()
    except (Exception, SystemExit) as error:
        raise UsageError(f"{path} failed as it was imported: {describe_failure(error)}") from error
    if not callable(function := getattr(module, short := name.rpartition(":")[2], None)):
        raise UsageError(f"{path} has no function {short}.")
    return function


def reachable_code(text: str, name: str) -> str:
    """The file's top-level statements, less the functions, classes and imports that `name` never uses."""
    statements = [each for each in ast.parse(text).body if not _is_inert(each)]
    needed = {each for each in statements if not _defined_names(each)}
    while True:
        used = {name} | {node.id for each in needed for node in ast.walk(each) if isinstance(node, ast.Name)}
        if not (more := {each for each in statements if _defined_names(each) & used} - needed):
            break
        needed |= more
    lines = text.split("\n")
    return "\n".join(
        line
        for each in statements
        if each in needed
        for line in lines[(*_decorators(each), each)[0].lineno - 1 : each.end_lineno]
    )


def imported_names(text: str, package: str = "") -> list[str]:
    """The modules that a file's imports may load: `from a.b import c` gives a, a.b and a.b.c."""
    paths, folders = [], package.split(".") if package else []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            paths += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = folders[: len(folders) + 1 - node.level] if node.level else []
            start += node.module.split(".") if node.module else []
            paths += [[*start, alias.name] for alias in node.names]
    return sorted({".".join(path[: end + 1]) for path in paths for end in range(len(path))})


def _defined_names(statement: ast.stmt) -> set[str]:
    """The names that a statement defines. Empty if it may do more than that, so that it always counts."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) and not statement.decorator_list:
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names} - {"*"}
    return set()


def _decorators(statement: ast.stmt) -> list[ast.stmt]:
    return getattr(statement, "decorator_list", [])


def _is_inert(statement: ast.stmt) -> bool:
    """Whether a statement is a docstring, or the block that runs only when the file is a script."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
