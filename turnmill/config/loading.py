"""From a YAML file, or from bare paths, to a checked config with absolute paths."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml

from turnmill.config.job import Config
from turnmill.config.source import name_after
from turnmill.core.errors import UsageError
from turnmill.storage.files import Files, absolute, is_remote

_TAG = "tag:yaml.org,2002:"


def is_config_path(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def load_config(path: str, *, input: str | None = None, output: str | None = None) -> Config:
    """The config in a YAML file. `input` and `output` replace its only source's path and its output."""
    given = _read_yaml(path)
    if output:
        given["output"] = absolute(output)
    if isinstance(given.get("sources"), list):
        given["sources"] = _with_distinct_default_names(given["sources"])
    folder = os.path.dirname(absolute(path))
    config = anchored(Config.parse(given, path, folder=folder), folder)
    if input is None:
        return config
    if len(config.sources) > 1:
        raise UsageError(
            f"--input replaces the path of a config's only source, but {path} has {len(config.sources)}. "
            "Change their paths in the config."
        )
    # The source keeps its name, so that a later run on another path adds to the same source.
    source = config.sources[0].model_copy(update={"path": (absolute(input),)})
    return config.model_copy(update={"sources": (source,)})


def config_for_paths(paths: Sequence[str], output: str) -> Config:
    """Default settings, with all the paths as one source."""
    return anchored(Config.parse({"sources": [{"path": paths, "name": "input"}], "output": output}), "")


class _LiteralLoader(yaml.SafeLoader):
    """YAML without the surprises that would silently change or drop a setting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            # In `roles`, a speaker may be called `true` or `no`.
            if key.tag == _TAG + "bool":
                key.tag = _TAG + "str"
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """`010` and `2024_01` stay text, and become a number only where the setting is one."""
        with suppress(ValueError):
            number = int(node.value) if node.tag == _TAG + "int" else float(node.value)
            if str(number) == node.value:
                return number
        return str(node.value)


_LiteralLoader.add_constructor(_TAG + "int", _LiteralLoader.construct_number)
_LiteralLoader.add_constructor(_TAG + "float", _LiteralLoader.construct_number)
_LiteralLoader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)


def _read_yaml(path: str) -> dict[str, Any]:
    try:
        given = yaml.load(Files().read(path), _LiteralLoader)
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror or error}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(
            f"{path}{line}: not valid YAML: {error.problem}. "
            "Indent with spaces, and quote a value that starts with * or holds a colon. Pasted text may hold "
            "a code fence or no-break spaces: remove them."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not UTF-8 text. Save the config as UTF-8.") from None
    if not isinstance(given, dict):
        raise UsageError(f"{path} should be a mapping of settings, with at least sources and output.")
    return given


def _with_distinct_default_names(sources: list[Any]) -> list[Any]:
    """Number the unnamed sources whose paths suggest the same name."""
    uses: Counter[str] = Counter()
    named = []
    for given in sources:
        if isinstance(given, dict) and not given.get("name") and isinstance(given.get("path"), str):
            name = name_after(given["path"])
            uses[name] += 1
            given = {**given, "name": name if uses[name] == 1 else f"{name}-{uses[name]}"}
        named.append(given)
    return named


def anchored(config: Config, base: str) -> Config:
    """The config with absolute paths, where relative ones start at `base`."""
    update: dict[str, Any] = {"output": absolute(config.output, base)}
    for name in ("sources", "protect"):
        update[name] = tuple(source.anchored(base) for source in getattr(config, name))
    if possible := config.exposure.possible:
        update["exposure"] = config.exposure.model_copy(update={"possible": absolute(possible, base)})
    paths = {}
    if template := config.episodes.template_file:
        paths["chat_template"] = absolute(template, base)
    if tokenizer := config.episodes.tokenizer:
        folder = absolute(tokenizer, base)
        if is_remote(tokenizer) or os.path.exists(folder):
            paths["tokenizer"] = folder
    update["episodes"] = config.episodes.model_copy(update=paths)
    return config.model_copy(update=update)
