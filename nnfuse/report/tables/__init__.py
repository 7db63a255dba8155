"""Builders that turn comparisons into format-independent `ReportTable` objects."""
