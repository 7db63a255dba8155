"""Time `load_table` against each format's plain reader, and time the data warnings and the summary."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from nnfuse.data import DataSource, collect_data_warnings, load_table
from nnfuse.data.summary import summarize_table

FEATURE_COUNT = 19
REPEAT_COUNT = 5


def _write_gaussian_csv(path: Path, row_count: int, digits: int | None) -> None:
    """Write Gaussian features and a class column, rounded to `digits` decimals unless that is None."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(row_count, FEATURE_COUNT)), columns=[f"x{index}" for index in range(FEATURE_COUNT)]
    )
    frame["class"] = rng.choice(["red", "green", "blue"], row_count)
    (frame if digits is None else frame.round(digits)).to_csv(path, index=False)


def _time_once(read: Callable[[], object]) -> float:
    """Return the seconds that one call of `read` takes."""
    start = time.perf_counter()
    read()
    return time.perf_counter() - start


def _time_csv_readers(path: Path) -> tuple[float, float]:
    """Return the best times of pandas and nnfuse. The runs alternate, so that both see the same system load."""
    source = DataSource(str(path))
    if not np.array_equal(load_table(source).values, pd.read_csv(path).iloc[:, :-1].to_numpy()):
        raise SystemExit(f"load_table returned unexpected values for {path.name}.")
    times = [
        (_time_once(lambda: pd.read_csv(path)), _time_once(lambda: load_table(source))) for _ in range(REPEAT_COUNT)
    ]
    baseline_seconds, nnfuse_seconds = np.min(times, axis=0)
    return baseline_seconds, nnfuse_seconds


def _run_csv_benchmark(row_count: int) -> None:
    """Print the times to read a CSV file with rounded and with full-precision values."""
    print(f"Reading {row_count:,} × {FEATURE_COUNT + 1} CSV, best of {REPEAT_COUNT}, pandas {pd.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "clean.csv"
        for title, digits in (("4 decimals", 4), ("full precision", None)):
            _write_gaussian_csv(path, row_count, digits)
            baseline_seconds, nnfuse_seconds = _time_csv_readers(path)
            print(
                f"{title:15} pandas.read_csv {baseline_seconds:.2f} s   nnfuse {nnfuse_seconds:.2f} s   "
                f"ratio {nnfuse_seconds / baseline_seconds:.2f}"
            )


def _run_binary_formats_benchmark(row_count: int, column_count: int) -> None:
    """Print the times to read embeddings from .npz and Parquet, and to check and summarise them."""
    print(f"Reading {row_count:,} × {column_count:,} float32 as float64, best of 3")
    rng = np.random.default_rng(0)
    vectors, labels = rng.standard_normal((row_count, column_count), dtype=np.float32), rng.integers(10, size=row_count)
    with tempfile.TemporaryDirectory() as directory:
        npz, parquet = Path(directory) / "wide.npz", Path(directory) / "wide.parquet"
        np.savez(npz, X=vectors, y=labels)
        pd.DataFrame({"embedding": list(vectors), "label": labels}).to_parquet(parquet)
        baseline_readers = {
            npz: lambda: np.load(npz)["X"].astype(np.float64),
            parquet: lambda: np.stack(pd.read_parquet(parquet)["embedding"]).astype(np.float64),
        }
        for path, read in baseline_readers.items():
            load = partial(load_table, DataSource(str(path)))
            if not np.array_equal(load().values, vectors):
                raise SystemExit(f"load_table returned unexpected values for {path.name}.")
            baseline_seconds, nnfuse_seconds = np.min([(_time_once(read), _time_once(load)) for _ in range(3)], axis=0)
            print(
                f"{path.suffix:15} plain reader {baseline_seconds:.2f} s   nnfuse {nnfuse_seconds:.2f} s   "
                f"ratio {nnfuse_seconds / baseline_seconds:.2f}"
            )
        table = load()
    print(f"data warnings {_time_once(lambda: collect_data_warnings(table)):.2f} s")
    print(f"describe's summary {_time_once(lambda: summarize_table(table)):.2f} s")


def run_reading_benchmark(tiny: bool) -> None:
    """Print the reading times for a tall CSV file and for wide binary files."""
    _run_csv_benchmark(500 if tiny else 1_000_000)
    _run_binary_formats_benchmark(*((100, 32) if tiny else (50_000, 1536)))
