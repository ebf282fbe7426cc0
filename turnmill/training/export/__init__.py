"""A dataset's episodes in the formats of other trainers."""

from turnmill.training.export.writing import Exported, ExportFormat, export_dataset

__all__ = ["ExportFormat", "Exported", "export_dataset"]
