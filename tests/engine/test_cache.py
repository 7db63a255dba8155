"""Shared work runs once and is charged in full to each method, measured with a fake clock."""

from types import SimpleNamespace

import pytest

from nnfuse.methods import make_method
from nnfuse.search import Index
from tests.classifiers.harness import evaluate_on_problem
from tests.oracles.problems import make_problem

BUILD_SECONDS, SEARCH_SECONDS = 100, 1


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def add_delay(method, seconds):
        def call_with_delay(*arguments):
            clock.now += seconds
            return method(*arguments)

        return call_with_delay

    monkeypatch.setattr(Index, "__init__", add_delay(Index.__init__, BUILD_SECONDS))
    monkeypatch.setattr(Index, "find_nearest", add_delay(Index.find_nearest, SEARCH_SECONDS))
    for module in ("cache", "batch_runner", "evaluation", "tuning"):
        monkeypatch.setattr(f"nnfuse.engine.{module}.get_time_excluding_jit", lambda: clock.now)
    return clock


def measure_timings(methods):
    return [
        (result.fit_seconds, result.predict_seconds, result.shared_method_count)
        for result in evaluate_on_problem(methods, make_problem("real"))
    ]


def test_one_search_serves_every_k_and_is_charged_to_each(clock):
    assert (
        measure_timings([make_method("knn", {"k": k}) for k in range(1, 11)])
        == [(BUILD_SECONDS, SEARCH_SECONDS, 10)] * 10
    )
    assert clock.now == BUILD_SECONDS + SEARCH_SECONDS


def test_method_is_charged_only_for_its_dependencies(clock):
    methods = [make_method("fused", {}), make_method("knn", {}), make_method("knn", {"metric": "cosine"})]
    assert measure_timings(methods) == [
        (2 * BUILD_SECONDS, 2 * SEARCH_SECONDS, 2),
        (BUILD_SECONDS, SEARCH_SECONDS, 2),
        (BUILD_SECONDS, SEARCH_SECONDS, 1),
    ]
    assert clock.now == 3 * (BUILD_SECONDS + SEARCH_SECONDS)


def test_tuning_time_is_included_in_fit_time(clock):
    assert measure_timings([make_method("knn", {"k": range(1, 11)}, ["k"])]) == [
        (2 * BUILD_SECONDS + SEARCH_SECONDS, SEARCH_SECONDS, 1)
    ]
