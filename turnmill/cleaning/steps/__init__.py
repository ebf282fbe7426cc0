"""Steps drop or rewrite conversations before episodes are made of them. Each has a file of its own."""

from turnmill.cleaning.steps.step import Step, StepOutput, apply_on_read, apply_steps, step_records

__all__ = ["Step", "StepOutput", "apply_on_read", "apply_steps", "step_records"]
