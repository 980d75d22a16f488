"""A run's report as files: one HTML page, Markdown, and figures. It needs no browser or network."""

from numscope.reports.documents import report_files

__all__ = ["report_files"]
