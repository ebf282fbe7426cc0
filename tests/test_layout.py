"""Imports point one way: pipelines, then transforms, then the logic."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(folder):
    # rglob does not follow the links to the other two folders.
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("turnmill", ("apache_beam", "turnmill.transforms", "turnmill.pipelines")),
        ("transforms", ("turnmill.pipelines",)),
    ],
)
def test_imports_point_one_way(folder, banned):
    found = [(path, name) for path, name in imports(folder) if path.name != "__main__.py"]
    assert len(found) > 50
    assert [(path, name) for path, name in found if name.startswith(banned)] == []
