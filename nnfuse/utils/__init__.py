"""General-purpose utilities: atomic file writes and thread-based parallelism."""
