"""Statistical comparison of methods (ranks, significance tests, summaries), computed from stored results."""
