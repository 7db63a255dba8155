"""Time `auto` against a 300-tree random forest, through the scikit-learn interface, and on a large input."""

from sklearn.ensemble import RandomForestClassifier

from benchmarks.inputs import BenchmarkData, convert_to_frame, generate_gaussian_data, load_scaled_data
from benchmarks.measure import format_target_status, get_peak_megabytes, measure_best_seconds, run_isolated, time_call

TARGET_SPEEDUPS = dict.fromkeys(["glass", "sonar", "wdbc", "pima", "vehicle", "vowel", "soybean", "credit-g"], 2)


def _create_auto_classifier():
    """Create an `AutoKNNClassifier`, importing it only in the process that is measured."""
    from nnfuse import AutoKNNClassifier

    return AutoKNNClassifier()


def _time_auto(data: BenchmarkData) -> float:
    """Return the seconds that `auto` takes to fit and predict, after a warm-up."""
    train, queries = data.split_train_test()
    X_train, X_test = convert_to_frame(train.values, data.nominal), convert_to_frame(queries, data.nominal)
    _create_auto_classifier().fit(X_train, train.labels).predict(X_test)
    return measure_best_seconds(lambda: _create_auto_classifier().fit(X_train, train.labels).predict(X_test))


def _time_random_forest(data: BenchmarkData) -> float:
    """Return the forest's best time on one core or all cores. Nominal codes are treated as numeric."""
    train, queries = data.split_train_test()
    forests = [RandomForestClassifier(300, n_jobs=job_count) for job_count in (1, -1)]
    return min(
        measure_best_seconds(lambda forest=forest: forest.fit(train.values, train.labels).predict(queries))
        for forest in forests
    )


def _measure_large_input(row_count: int) -> tuple[float, float]:
    """Return the seconds and peak megabytes to fit `row_count` × 32 and predict up to 20,000 rows."""
    data = generate_gaussian_data(row_count, 32, separation=0.3)
    return time_call(lambda: _create_auto_classifier().fit(data.values, data.labels).predict(data.values[:20_000]))[
        0
    ], get_peak_megabytes()


def run_auto_benchmark(tiny: bool = False) -> None:
    """Print the speed-up over the forest on each data set, then the cost of a million rows."""
    print("Seconds to fit four fifths of the rows and predict the rest")
    for name, target in list(TARGET_SPEEDUPS.items())[: 1 if tiny else None]:
        data = load_scaled_data(name, tiny)
        auto_seconds, forest_seconds = run_isolated(_time_auto, data), run_isolated(_time_random_forest, data)
        print(
            f"    {name:10}auto {auto_seconds:6.3f}  "
            f"forest {forest_seconds:6.3f} {forest_seconds / auto_seconds:5.1f}×; "
            f"at least {target}×: {format_target_status(forest_seconds >= target * auto_seconds)}"
        )
    row_count = 500 if tiny else 1_000_000
    seconds, megabytes = run_isolated(_measure_large_input, row_count)
    print(
        f"Fit {row_count:,} × 32 and predict {min(row_count, 20_000):,} rows: {seconds:.1f} s, {megabytes:.0f} MB; "
        f"within 10 minutes and 4 GB: {format_target_status(seconds < 600 and megabytes < 4000)}"
    )
