"""The choice of runner, and what each kind needs in order to start and stop well."""

from turnmill.pipelines.runners.runner import Runner, choose_runner

__all__ = ["Runner", "choose_runner"]
