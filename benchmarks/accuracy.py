"""Compare the log loss or RMSE of `auto` and baseline methods on real data sets.

Usage: python -m benchmarks.accuracy [SUITE]... [--auto-only] [--table NAME]...

Baseline results are cached in build/accuracy. Delete that directory to recompute them.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
from sklearn.metrics import r2_score, root_mean_squared_error

from benchmarks import accuracy_peers as peers
from benchmarks import accuracy_tables as tables
from benchmarks.measure import run_isolated, time_call

_CACHE_DIRECTORY = Path(__file__).parents[1] / "build" / "accuracy"
_MIN_PROBABILITY = 1e-4
"""Lower clipping bound: a random forest can give the true class probability 0, which makes the log loss infinite."""
_TINY_ROW_COUNT = 300


class AccuracySuite(NamedTuple):
    """A list of data sets with its row limit, splitting function and baseline methods."""

    sources: list[tables.DatasetSource]
    max_rows: int
    make_splits: Callable
    peers: dict[str, Callable]
    is_regression: bool = False

    @property
    def loss_name(self) -> str:
        """The name of `AccuracyResult.loss`."""
        return "RMSE" if self.is_regression else "log loss"

    @property
    def score_name(self) -> str:
        """The name of `AccuracyResult.score`."""
        return "R²" if self.is_regression else "accuracy"


class AccuracyResult(NamedTuple):
    """Test scores of one method on one data set."""

    loss: float
    score: float
    seconds: float
    """Total fit and predict time over all splits."""


_DEFAULT_PEERS = {
    "CatBoost": peers.predict_with_catboost,
    "LightGBM": peers.predict_with_lightgbm,
    "forest": peers.predict_with_random_forest,
    "logistic": peers.predict_with_logistic_regression,
}
_REGRESSION_PEERS = {
    "CatBoost": peers.regress_with_catboost,
    "LightGBM": peers.regress_with_lightgbm,
    "forest": peers.regress_with_random_forest,
    "ridge": peers.regress_with_ridge,
}
SUITES = {
    "small": AccuracySuite(tables.SMALL_DATASETS, 10_000, tables.split_three_folds, _DEFAULT_PEERS),
    "large": AccuracySuite(
        tables.LARGE_DATASETS, 60_000, tables.split_holdout, {"LightGBM": peers.predict_with_early_stopped_lightgbm}
    ),
    "regression": AccuracySuite(
        tables.REGRESSION_DATASETS, 5000, tables.split_three_folds, _REGRESSION_PEERS, is_regression=True
    ),
}


def predict_with_auto(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Fit `auto` and return probabilities of shape (n_test, n_classes)."""
    from nnfuse import AutoKNNClassifier

    return AutoKNNClassifier().fit(X_train, y_train).predict_proba(X_test)


def regress_with_auto(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Fit `auto` and return predictions of shape (n_test,)."""
    from nnfuse import AutoKNNRegressor

    return AutoKNNRegressor().fit(X_train, y_train).predict(X_test)


def _score_probabilities(probabilities: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Return the clipped log loss and the accuracy."""
    true_class_probabilities = probabilities[np.arange(len(labels)), labels].clip(_MIN_PROBABILITY)
    return -np.log(true_class_probabilities).mean(), np.mean(probabilities.argmax(axis=1) == labels)


def _evaluate_method(method: Callable, frame: pd.DataFrame, targets: np.ndarray, splits: list) -> AccuracyResult:
    """Score `method` on `splits`. Classification scores are means over the splits, and regression scores are pooled."""
    warmup_indices = np.arange(len(targets))[:: max(1, len(targets) // 100)]
    if method in (predict_with_auto, regress_with_auto):  # exclude the one-time loading of compiled kernels
        method(frame.iloc[warmup_indices], targets[warmup_indices], frame.iloc[warmup_indices])
    timed_outputs = [
        time_call(lambda train=train, test=test: method(frame.iloc[train], targets[train], frame.iloc[test]))
        for train, test in splits
    ]
    seconds, outputs = zip(*timed_outputs, strict=True)
    test_targets = [targets[test] for _, test in splits]
    if targets.dtype.kind == "f":
        y_true, y_pred = np.concatenate(test_targets), np.concatenate(outputs)
        return AccuracyResult(root_mean_squared_error(y_true, y_pred), r2_score(y_true, y_pred), sum(seconds))
    scores = np.mean(list(map(_score_probabilities, outputs, test_targets)), axis=0)
    return AccuracyResult(*scores.tolist(), sum(seconds))


def _evaluate_dataset(
    suite_name: str, source: tables.DatasetSource, with_peers: bool, tiny: bool
) -> dict[str, AccuracyResult]:
    """Return results by method name, from the cache for the baselines that it holds."""
    suite = SUITES[suite_name]
    load_dataset = tables.load_regression_dataset if suite.is_regression else tables.load_dataset
    frame, targets = load_dataset(source, _TINY_ROW_COUNT if tiny else suite.max_rows)
    problem = frame, targets, suite.make_splits(targets)
    auto_method = regress_with_auto if suite.is_regression else predict_with_auto
    results = {"auto": run_isolated(_evaluate_method, auto_method, *problem)}
    for peer, method in suite.peers.items():
        path = _CACHE_DIRECTORY / f"{suite_name}-{source.name}-{peer}.json"
        if path.exists() and not tiny:
            results[peer] = AccuracyResult(*json.loads(path.read_text()).values())
        elif with_peers:
            results[peer] = run_isolated(_evaluate_method, method, *problem)
            if not tiny:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(results[peer]._asdict()))
    return results


def _print_summary(
    suite: AccuracySuite, results_by_dataset: list[dict[str, AccuracyResult]], peer_names: list[str]
) -> None:
    """Compare `auto` with each baseline. The arrays have shape (n_methods, n_datasets), with `auto` first."""
    losses, scores, seconds = np.array(
        [[results[name] for name in ["auto", *peer_names]] for results in results_by_dataset]
    ).T
    for index, name in enumerate(peer_names, 1):
        ratios, time_ratios = losses[0] / losses[index], seconds[0] / seconds[index]
        print(
            f"auto against {name}: {suite.loss_name} × {np.exp(np.log(ratios).mean()):.3f}, "
            f"lower on {(ratios < 1).sum()} of {len(ratios)}; "
            f"{suite.score_name} {100 * (scores[0] - scores[index]).mean():+.2f} points; time × "
            f"{np.exp(np.log(time_ratios).mean()):.2f} (total × {seconds[0].sum() / seconds[index].sum():.2f})"
        )
    ratios_to_best = losses[0] / losses[1:].min(axis=0)
    print(
        f"auto is best on {(ratios_to_best < 1).sum()} of {len(ratios_to_best)}; "
        f"worst {suite.loss_name} ratio to the best baseline: {ratios_to_best.max():.3f}"
    )


def _format_loss(loss: float) -> str:
    """Format a loss with four significant digits, without an exponent."""
    return f"{loss:,.{max(0, 3 - int(np.floor(np.log10(loss or 1))))}f}"


def _print_markdown_table(
    sources: list[tables.DatasetSource], results_by_dataset: list[dict[str, AccuracyResult]], names: list[str]
) -> None:
    """Print the losses as a Markdown table, with each data set's lowest in bold."""
    print(f"\n| Table | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for source, results in zip(sources, results_by_dataset, strict=False):
        losses = [results[name].loss for name in names]
        fields = (f"**{_format_loss(loss)}**" if loss == min(losses) else _format_loss(loss) for loss in losses)
        print(f"| {source.name} | {' | '.join(fields)} |")


def run_accuracy_benchmark(
    tiny: bool = False, suites: tuple[str, ...] = (), dataset_names: tuple[str, ...] = (), with_peers: bool = True
) -> None:
    """Print the scores on each data set and a summary of each suite.

    Parameters
    ----------
    tiny : bool
        Use a sample of each suite's first data set, and bypass the cache.
    suites, dataset_names : tuple of str
        The suites and data sets to run. Empty selects all.
    with_peers : bool
        Run the baselines that have no cached result.
    """
    for name in suites or SUITES:
        columns = f"{SUITES[name].loss_name}, {SUITES[name].score_name} and seconds"
        print(f"{name.capitalize()} tables: {columns}. Ratios are geometric means.")
        sources = [source for source in SUITES[name].sources if not dataset_names or source.name in dataset_names]
        results_by_dataset = []
        for source in sources[: 1 if tiny else None]:
            results_by_dataset.append(_evaluate_dataset(name, source, with_peers, tiny))
            fields = (
                f"{method_name} {_format_loss(result.loss)} {result.score:6.1%} {result.seconds:5.1f}"
                for method_name, result in results_by_dataset[-1].items()
            )
            print(f"    {source.name:20}{' | '.join(fields)}", flush=True)
        if results_by_dataset and (
            names := [peer for peer in SUITES[name].peers if all(peer in results for results in results_by_dataset)]
        ):
            _print_summary(SUITES[name], results_by_dataset, names)
            _print_markdown_table(sources, results_by_dataset, ["auto", *names])


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--table", "dataset_names", multiple=True, help="Run only this data set. Repeatable.")
@click.option("--auto-only", is_flag=True, help="Do not run the baselines; show their cached results.")
def _run_cli(suites: tuple[str, ...], dataset_names: tuple[str, ...], auto_only: bool) -> None:
    """Run the benchmark with the command-line options."""
    run_accuracy_benchmark(suites=suites, dataset_names=dataset_names, with_peers=not auto_only)


if __name__ == "__main__":
    _run_cli()
