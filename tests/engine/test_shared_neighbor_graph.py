"""Tuning with a shared neighbor graph equals tuning each fold independently."""

from dataclasses import replace

import numpy as np
import pytest

from nnfuse.engine import shared_neighbor_graph
from nnfuse.engine.shared_neighbor_graph import FilteredGraphSearcher
from nnfuse.engine.tuning import predict_out_of_fold
from nnfuse.methods import make_method
from tests.classifiers.harness import make_training_set
from tests.oracles.problems import make_problem


@pytest.fixture
def graph_searches(monkeypatch):
    """Record one entry for each batch that is served from a shared graph."""
    calls, search = [], FilteredGraphSearcher.find_nearest
    monkeypatch.setattr(shared_neighbor_graph, "_MIN_FOLD_ROWS", 10)
    monkeypatch.setattr(FilteredGraphSearcher, "find_nearest", lambda *arguments: calls.append(1) or search(*arguments))
    return calls


def assert_sharing_preserves_predictions(parent, methods):
    for fold in range(5):
        fold_training = parent.select_rows(np.arange(len(parent)) % 5 != fold)
        shared, unshared = (
            dict(predict_out_of_fold(methods, training, 0, True))
            for training in (fold_training, replace(fold_training))
        )
        for method_index in unshared:
            np.testing.assert_allclose(
                shared[method_index].probabilities, unshared[method_index].probabilities, atol=1e-9
            )
            np.testing.assert_array_equal(shared[method_index].y_pred, unshared[method_index].y_pred)


@pytest.mark.parametrize("extra_ranks", [0, 16])
@pytest.mark.parametrize(("columns", "distinct"), [("ggdd", None), ("ggnd", 60), ("dddddd", None)])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "canberra"])
def test_shared_graph_preserves_predictions_with_ties_and_duplicates(
    graph_searches, monkeypatch, metric, columns, distinct, extra_ranks
):
    monkeypatch.setattr(shared_neighbor_graph, "_EXTRA_RANKS", extra_ranks)
    parent = make_training_set(make_problem("grid", rows=300, columns=columns, distinct=distinct))
    methods = [make_method(name, {"k": k, "metric": metric}) for name in ("knn", "fused") for k in (1, 4, 9)]
    assert_sharing_preserves_predictions(parent, methods)
    assert graph_searches


def test_fold_with_different_ranges_or_medians_does_not_use_shared_graph(graph_searches):
    problem = make_problem("grid", rows=300, columns="dddd")
    problem.values[3, 0] = 9
    assert_sharing_preserves_predictions(make_training_set(problem), [make_method("knn", {"k": 3})])
    assert len(graph_searches) == 3
    assert_sharing_preserves_predictions(
        make_training_set(make_problem("gaps", rows=300)), [make_method("knn", {"k": 3})]
    )
