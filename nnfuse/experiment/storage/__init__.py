"""On-disk state of a study: the locked output directory and the cache of completed tasks."""
