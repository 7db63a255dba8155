"""Renderers of the report model for the terminal, plain text, Markdown, LaTeX and HTML."""
