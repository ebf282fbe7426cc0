"""Steps drop or rewrite conversations before episodes are made of them."""

from turnmill.cleaning.steps.step import Step, StepOutput, apply_on_read, apply_steps, step_records

__all__ = ["Step", "StepOutput", "apply_on_read", "apply_steps", "step_records"]
