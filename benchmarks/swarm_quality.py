"""Compare the accuracy of `knn-pso` with kNN."""

from collections.abc import Iterator

import numpy as np
from sklearn.model_selection import StratifiedKFold

from benchmarks import accuracy_tables
from benchmarks.inputs import generate_gaussian_data
from benchmarks.measure import format_target_status, time_call
from nnfuse.data import DataSource, infer_frame_features, load_catalog, load_table
from nnfuse.data.targets import ClassificationTarget
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.methods import make_method

K_GRID = {"k": list(range(1, 31))}
METHODS = {
    "knn": make_method("knn", K_GRID, ["k"]),
    "one swarm": make_method("knn-pso", K_GRID | {"swarms": 1}, ["k"]),
    "default": make_method("knn-pso", K_GRID, ["k"]),
}
MAX_ROWS, MAX_TIME_RATIO = 800, 3


def _iter_bundled_datasets() -> Iterator[tuple[str, TrainingSet]]:
    """Yield (name, training set) for every bundled classification set."""
    names = [name for name, entry in load_catalog().items() if entry.classes]
    return ((name, TrainingSet.from_table(load_table(DataSource(name)))) for name in names)


def _iter_external_datasets() -> Iterator[tuple[str, TrainingSet]]:
    """Yield (name, training set) for the accuracy benchmark's small suite, subsampled to `MAX_ROWS`."""
    for source in accuracy_tables.SMALL_DATASETS:
        frame, labels = accuracy_tables.load_dataset(source, MAX_ROWS)
        features, values = infer_frame_features(frame)
        nominal = np.array([feature.kind == "nominal" for feature in features])
        yield source.name, TrainingSet(values, nominal, ClassificationTarget(labels, int(labels.max()) + 1))


def _cross_validate_method(training: TrainingSet, method_name: str) -> tuple[float, float]:
    """Return the mean accuracy in percent and the total seconds of stratified 5-fold cross-validation."""

    def score_fold(fold: int, train_indices: np.ndarray, test_indices: np.ndarray) -> float:
        predictor = Predictor.fit(METHODS[method_name], training.select_rows(train_indices), seed=fold)
        return 100 * np.mean(predictor.predict(training.values[test_indices]) == training.labels[test_indices])

    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(training.labels, training.labels)
    seconds, accuracies = time_call(lambda: [score_fold(fold, *split) for fold, split in enumerate(folds)])
    return float(np.mean(accuracies)), seconds


def compare_accuracy(title: str, datasets: Iterator[tuple[str, TrainingSet]], target_gain: float, tiny: bool) -> None:
    """Print the accuracy of `METHODS` and their gain over `knn`.

    Parameters
    ----------
    title : str
        Heading of the output.
    datasets : iterator of (str, TrainingSet)
        Named data sets.
    target_gain : float
        Required mean gain of the default `knn-pso`, in percentage points.
    tiny : bool
        Use only the first data set.
    """
    print(f"\n{title}: accuracy on five folds of {', '.join(METHODS)}")
    results = []
    for name, training in datasets:
        results.append([_cross_validate_method(training, method_name) for method_name in METHODS])
        print(f"{name:20}", *(f"{accuracy:5.1f}" for accuracy, _ in results[-1]))
        if tiny:
            break
    accuracy, seconds = np.moveaxis(results, 2, 0)
    for method_name, method_accuracies, total_seconds in zip(METHODS, accuracy.T, seconds.sum(axis=0), strict=True):
        gains = (method_accuracies - accuracy[:, 0]).round(6)
        win_loss_summary = f"wins {(gains > 0).sum()}, losses {(gains < 0).sum()}"
        print(
            f"{method_name:10} {method_accuracies.mean():.1f}  {gains.mean():+.2f}  {win_loss_summary}  "
            f"{total_seconds:.1f} s"
        )
    gain, time_ratio = np.mean(accuracy[:, 2] - accuracy[:, 0]), seconds[:, 2].sum() / seconds[:, 1].sum()
    print(
        f"target {target_gain:+}: {format_target_status(gain >= target_gain)}; "
        f"{time_ratio:.1f}× one swarm's time: {format_target_status(time_ratio <= MAX_TIME_RATIO)}"
    )


def run_swarm_quality_benchmark(tiny: bool = False) -> None:
    """Print the accuracy comparisons, then the `knn-pso` fit time on wide data."""
    Predictor.fit(METHODS["default"], generate_gaussian_data(100, 4).to_training_set(), seed=0)  # loads the kernels
    compare_accuracy("Bundled sets", _iter_bundled_datasets(), 1, tiny)
    compare_accuracy(f"External data sets, subsampled to {MAX_ROWS} rows", _iter_external_datasets(), 3, tiny)
    wide_training = generate_gaussian_data(*(200, 300) if tiny else (2000, 5000)).to_training_set()
    seconds = time_call(lambda: Predictor.fit(make_method("knn-pso", {}), wide_training, seed=0))[0]
    print(f"\nknn-pso fits {len(wide_training):,} × {len(wide_training.nominal):,} in {seconds:.1f} s")
