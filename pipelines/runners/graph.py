"""A job graph, as a dry run prints it."""

from collections.abc import Iterator
from typing import Any

# Below this depth are the insides of Beam's own composites.
_DEPTH = 3


def describe_graph(graph: Any, runner_name: str) -> str:
    """An outline of a `Pipeline` message from Beam's runner API, and its size."""
    steps = graph.components.transforms

    def outline(names: list[str], parent: str, depth: int) -> Iterator[str]:
        for step in (steps[name] for name in names):
            yield "  " * depth + step.unique_name.removeprefix(parent + "/")
            if depth + 1 < _DEPTH:
                yield from outline(step.subtransforms, step.unique_name, depth + 1)

    leaves = sum(not step.subtransforms for step in steps.values())
    closing = (
        f"Dry run for {runner_name}: {leaves} steps in a graph of {graph.ByteSize() / 1000:,.0f} kB. "
        "Nothing was submitted."
    )
    top = [name for root in graph.root_transform_ids for name in steps[root].subtransforms or [root]]
    return "\n".join([*outline(top, "", 0), "", closing])
