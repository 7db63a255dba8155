"""Measure fitness evaluations per second in feature selection, against NiaPy with `cross_val_score`."""

from importlib import import_module
from unittest.mock import patch

import numpy as np

from benchmarks.inputs import BenchmarkData, load_scaled_data
from benchmarks.measure import format_target_status, measure_best_seconds, run_isolated

DATASETS = ["sonar", "wdbc"]
NIAPY_ALGORITHMS = ["DifferentialEvolution", "GeneticAlgorithm", "GreyWolfOptimizer", "ParticleSwarmAlgorithm"]
NIAPY_TARGET, PSO_TARGET = 25, 50
K, PARTICLE_COUNT, SIZE_PENALTY = 5, 15, 0.01


def _measure_nnfuse_rates(data: BenchmarkData, optimizer: str, evaluation_count: int) -> tuple[float, float]:
    """Return the evaluations per second over a complete fit, including and excluding fitness cache hits."""
    from nnfuse.classifiers.knn_pso import objective
    from nnfuse.engine import Predictor
    from nnfuse.methods import make_method

    parameters = {"k": K, "feature_weights": "binary", "size_penalty": SIZE_PENALTY, "particles": PARTICLE_COUNT}
    method = make_method("knn-pso", parameters | {"optimiser": optimizer, "evaluations": evaluation_count})
    training = data.to_training_set()
    count_errors = objective.HeldOutErrorCounter._count_uncached_errors
    with patch.object(
        objective.HeldOutErrorCounter, "_count_uncached_errors", autospec=True, side_effect=count_errors
    ) as spy:
        Predictor.fit(method, training, seed=0)
    seconds = measure_best_seconds(lambda: Predictor.fit(method, training, seed=0))
    return evaluation_count / seconds, sum(len(call.args[1]) for call in spy.call_args_list) / seconds


def _measure_baseline_rate(data: BenchmarkData, name: str, evaluation_count: int) -> float:
    """Return the evaluations per second of NiaPy's algorithm `name` with 5-fold `cross_val_score` as fitness."""
    from niapy.problems import Problem
    from niapy.task import Task
    from sklearn.model_selection import cross_val_score
    from sklearn.neighbors import KNeighborsClassifier

    class FeatureSelectionProblem(Problem):
        """Minimise a weighted sum of the error rate and the fraction of selected features."""

        def _evaluate(self, x: np.ndarray) -> float:
            is_selected = x > 0.5
            if not is_selected.any():
                return 1.0
            accuracy = cross_val_score(KNeighborsClassifier(K), data.values[:, is_selected], data.labels, cv=5).mean()
            return (1 - SIZE_PENALTY) * (1 - accuracy) + SIZE_PENALTY * is_selected.mean()

    def run_search() -> None:
        algorithm = getattr(import_module("niapy.algorithms.basic"), name)(population_size=PARTICLE_COUNT, seed=0)
        algorithm.run(Task(FeatureSelectionProblem(data.values.shape[1], 0, 1), max_evals=evaluation_count))
        if algorithm.exception:
            raise algorithm.exception

    return evaluation_count / measure_best_seconds(run_search)


def run_swarm_throughput_benchmark(tiny: bool = False) -> None:
    """Print the evaluation rate and the speed-up for each data set and optimiser."""
    nnfuse_budget, baseline_budget = (30, 16) if tiny else (1000, 150)
    for dataset in DATASETS:
        data = load_scaled_data(dataset, tiny)
        baseline_rates = {
            name: run_isolated(_measure_baseline_rate, data, name, baseline_budget) for name in NIAPY_ALGORITHMS
        }
        cases = [("pso", max(baseline_rates.values()), PSO_TARGET)]
        cases += [(f"niapy.algorithms.basic.{name}", baseline_rates[name], NIAPY_TARGET) for name in NIAPY_ALGORITHMS]
        for optimizer, baseline_rate, target in cases:
            nnfuse_rate, uncached_rate = run_isolated(_measure_nnfuse_rates, data, optimizer, nnfuse_budget)
            print(
                f"{dataset:6} {optimizer.rpartition('.')[2]:23} nnfuse {nnfuse_rate:7,.0f}/s   "
                f"baseline {baseline_rate:4,.0f}/s   "
                f"{nnfuse_rate / baseline_rate:.0f}×; "
                f"target {target}×: {format_target_status(nnfuse_rate / baseline_rate >= target)}"
                f"   ({uncached_rate / baseline_rate:.0f}× excluding cache hits)"
            )
