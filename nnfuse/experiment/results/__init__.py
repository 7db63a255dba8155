"""The result tables of a run: their schema, their aggregation from fold results, and the run's metadata."""

from nnfuse.experiment.results.schema import Results, load_results

__all__ = ["Results", "load_results"]
