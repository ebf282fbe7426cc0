"""Users' own functions as settings: named as FILE:FUNCTION or MODULE:FUNCTION, or given as they are."""

import importlib
import inspect
import posixpath
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import cloudpickle
import msgspec
import xxhash
from pydantic_core import core_schema

from turnmill.config.neighbours import CodeFile, PrivatePackage, with_neighbours
from turnmill.config.reachable import imported_names, reachable_code
from turnmill.core.errors import UsageError
from turnmill.storage.files import Files, absolute

_loading = threading.Lock()


@dataclass(frozen=True)
class Function:
    """It holds its code, so it reaches every worker inside the job. One that a dataset names holds none."""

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
    """What it was bound to counts as its code: a partial's arguments, a closure, an object's fields."""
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
