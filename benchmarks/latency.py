"""Measure how long a loaded model takes to predict a one-row data frame."""

import statistics
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import nnfuse

_WARMUP_CALLS = 20


def make_tables(row_count: int) -> dict[str, pd.DataFrame]:
    """Return a table of ten numeric features, and one that adds categories, a date and missing values."""
    generator = np.random.default_rng(0)
    numeric = pd.DataFrame(generator.normal(size=(row_count, 10))).add_prefix("feature_")
    numeric["class"] = np.where(numeric.iloc[:, :3].sum(axis=1) + generator.normal(size=row_count) > 0, "a", "b")
    mixed = numeric.assign(
        feature_9=numeric["feature_9"].mask(generator.random(row_count) < 0.1),
        region=generator.choice(["north", "south", "east", "west"], row_count),
        plan=generator.choice(["basic", "plus", None], row_count),
        opened=(np.datetime64("2020-01-01") + generator.integers(0, 900, row_count)).astype(str),
    )
    return {"numeric": numeric, "mixed": mixed}


def run_latency_benchmark(tiny: bool = False) -> None:
    """Print the median wall and CPU time of `predict` over distinct one-row frames. `tiny` shrinks the tables."""
    row_count, query_count = (300, 60) if tiny else (5000, 500)
    for table_name, table in make_tables(row_count + query_count).items():
        queries = [table.iloc[[index]] for index in range(row_count, len(table))]
        for classifier in ("knn", "auto"):
            with TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
                path = Path(directory, "model.nnfuse")
                keep = table.columns.intersection(["opened"]).tolist()
                fitted = nnfuse.fit(table[:row_count], "class", classifier=classifier, keep=keep, cv=False)
                nnfuse.save_model(fitted, path)
                model = nnfuse.load_model(path)
            timings = []
            for query in queries:
                wall_start, cpu_start = time.perf_counter(), time.process_time()
                model.predict(query)
                timings.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))
            wall_ms, cpu_ms = (1000 * statistics.median(times) for times in zip(*timings[_WARMUP_CALLS:], strict=True))
            print(f"{classifier}, {row_count:,} {table_name} rows: {wall_ms:.2f} ms wall, {cpu_ms:.2f} ms CPU")
