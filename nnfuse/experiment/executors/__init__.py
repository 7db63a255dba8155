"""Executors, which run tasks locally or on a Dask cluster and yield their results in order of completion."""
