"""The choice of runner, and what each kind needs in order to start and stop well."""

from turnmill.pipelines.runners.choice import choose_runner
from turnmill.pipelines.runners.dataflow import LostContact
from turnmill.pipelines.runners.runner import Runner

__all__ = ["LostContact", "Runner", "choose_runner"]
