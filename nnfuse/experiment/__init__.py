"""Cross-validation studies: planning a config, executing and caching its tasks, and aggregating the results."""
