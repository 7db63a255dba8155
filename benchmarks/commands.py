"""Time complete nnfuse commands, including interpreter start-up."""

import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import (
    NNFUSE_COMMAND,
    format_target_status,
    measure_best_seconds,
    measure_command,
    measure_study,
)
from nnfuse.data import DataSource, load_table
from nnfuse.model_selection.leakage import detect_leakage

BENCHMARK_DIRECTORY = Path(__file__).parent
# Data set, metrics, k values, cross-validation repeats, runs of the script, target speed-up
GRID_SEARCH_CASES = [
    ("glass", ["euclidean", "cosine", "minkowski", "hamming", "manhattan"], [6, 12, 18], 10, 2, 3.5),
    ("letter", ["euclidean", "manhattan"], list(range(1, 31)), 1, 1, 30),
]

LEAKAGE_SHAPES = [(1_000, 20), (10_000, 20), (100_000, 20), (2_000, 1_000)]


def run_grid_search_benchmark(tiny: bool = False) -> None:
    """Time `nnfuse run` against a `GridSearchCV` script on the same folds."""
    for name, metrics, k_values, repeats, run_count, target in GRID_SEARCH_CASES[: 1 if tiny else None]:
        fold_count, repeats, run_count = (2, 1, 1) if tiny else (10, repeats, run_count)
        config = {
            "dataset": name,
            "metric": metrics,
            "k": k_values,
            "cv": {"folds": fold_count, "repeats": repeats, "seed": 0},
        }
        nnfuse_run = measure_study(config, repeats=1 if tiny else 3)
        (path,) = (BENCHMARK_DIRECTORY.parent / "datasets").glob(f"{name}.csv*")
        script = [
            sys.executable,
            BENCHMARK_DIRECTORY / "grid_search.py",
            path,
            ",".join(metrics),
            ",".join(map(str, k_values)),
        ]
        script_run = min(measure_command([*script, fold_count, repeats]) for _ in range(run_count))
        speedup = script_run.seconds / nnfuse_run.seconds
        print(
            f"{name}, {len(metrics)} metrics × {len(k_values)} k, {repeats} × {fold_count} folds: {speedup:.1f}×",
            end="",
        )
        print(f"; target {target}×: {format_target_status(speedup >= target)}")
        accuracies = pd.read_csv(io.StringIO(nnfuse_run.output))["accuracy"].mean(), float(script_run.output)
        for title, measurement, accuracy in zip(
            ("nnfuse", "GridSearchCV"), (nnfuse_run, script_run), accuracies, strict=True
        ):
            print(
                f"    {title:13}{measurement.seconds:8.2f} s {measurement.megabytes:6.0f} MB  "
                f"mean accuracy {accuracy:.4f}"
            )
    print("MB is the largest single process. The accuracies differ because the two break ties differently.")


def run_leave_one_out_benchmark(tiny: bool = False) -> None:
    """Time leave-one-out and nested tuning of k against a sweep of k with 10-fold cross-validation."""
    config = {"dataset": "iris" if tiny else "letter", "k": "1..30", "scale": "minmax"}
    ten_fold_run, leave_one_out_run = (
        measure_study(config | {"cv": cv}, repeats=1 if tiny else 3) for cv in ({"folds": 10}, "loo")
    )
    ratio = leave_one_out_run.seconds / ten_fold_run.seconds
    print(f"{config['dataset']}, k = 1..30: {ratio:.2f}× the time; at most 2×: {format_target_status(ratio <= 2)}")
    for title, measurement in (("leave-one-out", leave_one_out_run), ("10 folds", ten_fold_run)):
        print(f"    {title:14}{measurement.seconds:7.2f} s {measurement.megabytes:6.0f} MB")
    tuned_run = measure_study(config | {"tune": ["k"]}, repeats=1 if tiny else 3)
    print(
        f"Tuning k inside those 10 folds: {tuned_run.seconds:.2f} s, "
        f"{tuned_run.seconds / ten_fold_run.seconds:.2f}× the sweep"
    )


def _write_independent_rows(path: Path, row_count: int, feature_count: int) -> None:
    """Write a CSV file without leakage. Its date column and prefixed identifier exercise those detectors too."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, feature_count))).add_prefix("x").round(3)
    frame["id"] = [f"site{rng.integers(40)}_{row}" for row in range(row_count)]
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, row_count), "D")
    frame["class"] = np.where(frame["x0"] + rng.normal(size=row_count) > 0, "a", "b")
    frame.to_csv(path, index=False)


def run_leakage_detection_benchmark(tiny: bool = False) -> None:
    """Print the time of leakage detection as a fraction of `nnfuse fit`, on data without leakage."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "rows.csv"
        for row_count, feature_count in [(100, 3)] if tiny else LEAKAGE_SHAPES:
            _write_independent_rows(path, row_count, feature_count)
            table = load_table(DataSource(str(path)))
            detect_leakage(table)
            detection_seconds = measure_best_seconds(lambda table=table: detect_leakage(table))
            for classifier in ("knn", "auto"):
                arguments = ["fit", path, "-o", "model", "--classifier", classifier, "--group", "none"]
                fit_seconds = measure_command([*NNFUSE_COMMAND, *arguments], Path(directory)).seconds
                print(
                    f"{row_count:>7,} × {feature_count:<5,} {classifier:5} checks {detection_seconds:6.3f} s, "
                    f"fit {fit_seconds:7.2f} s: "
                    f"{detection_seconds / fit_seconds:5.1%}; "
                    f"at most a tenth: {format_target_status(detection_seconds <= fit_seconds / 10)}"
                )
