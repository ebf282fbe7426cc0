"""`report.html`: one offline page about a dataset and its plan."""

from turnmill.report.page import write_report

__all__ = ["write_report"]
