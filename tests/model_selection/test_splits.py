"""Fold assignment, compared with the splitters of scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn import model_selection
from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold, StratifiedShuffleSplit, TimeSeriesSplit

from nnfuse.data.table import Feature, Table
from nnfuse.data.targets import ClassificationTarget
from nnfuse.exceptions import InputError
from nnfuse.model_selection.splits import CvConfig, make_splits

pytestmark = pytest.mark.filterwarnings("ignore:The least populated class")


def make_table(labels, **table_fields):
    classes, codes = np.unique(labels, return_inverse=True)
    return Table(
        "t",
        (Feature("x", "numeric"),),
        np.zeros((len(codes), 1)),
        "y",
        ClassificationTarget(codes, len(classes), tuple(map(str, classes))),
        **table_fields,
    )


@pytest.mark.parametrize("seed", range(40))
def test_folds_match_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    labels = generator.geometric(generator.uniform(0.03, 0.6), generator.integers(12, 120))
    folds = int(generator.integers(2, 12))
    splitter = RepeatedStratifiedKFold if np.bincount(labels).max() >= folds else RepeatedKFold
    expected = splitter(n_splits=folds, n_repeats=3, random_state=seed).split(labels, labels)
    splits = make_splits(CvConfig(folds=folds, repeats=3, seed=seed), make_table(labels))
    for fold, (train, test) in zip(splits.folds, expected, strict=True):
        assert splits.get_test_indices(*fold).tolist() == test.tolist()
        assert splits.get_train_indices(*fold).tolist() == train.tolist()


def test_classes_smaller_than_fold_count_give_unstratified_folds(caplog):
    assert make_splits(CvConfig(folds=3), make_table(list("aabb"))).test_sizes.tolist() == [[2, 1, 1]]
    assert "not stratified" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_grouped_folds_are_disjoint_and_non_empty(seed):
    generator = np.random.default_rng(seed)
    groups = np.append(np.arange(5), generator.geometric(0.5, 40))
    table = make_table(generator.geometric(0.6, 45), reserved_columns={"site": groups})
    splits = make_splits(CvConfig(folds=5, repeats=2, seed=seed, group="site"), table)
    assert splits.test_sizes.min() > 0
    for folds in splits.test_fold:
        assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


def test_digest_distinguishes_splits():
    table = make_table(list("ab") * 10)
    cv_configs = [CvConfig(), CvConfig(seed=1), CvConfig(repeats=2), CvConfig(loo=True), CvConfig()]
    assert len({make_splits(cv, table).digest for cv in cv_configs}) == 4


def list_index_pairs(splits):
    return [
        (splits.get_train_indices(*fold).tolist(), splits.get_test_indices(*fold).tolist()) for fold in splits.folds
    ]


@pytest.mark.parametrize("seed", range(5))
def test_holdout_matches_scikit_learn(seed):
    labels = np.random.default_rng(seed).choice(3, 71, p=[0.6, 0.25, 0.15])
    expected = StratifiedShuffleSplit(4, test_size=0.2, random_state=seed).split(labels, labels)
    splits = make_splits(CvConfig(holdout=0.2, repeats=4, seed=seed), make_table(labels))
    assert list_index_pairs(splits) == [(sorted(train), sorted(test)) for train, test in expected]
    assert (splits.train_sizes.tolist(), splits.test_sizes.tolist()) == ([[56]] * 4, [[15]] * 4)


def test_holdout_keeps_groups_together_and_rejects_single_row_class():
    table = make_table(list("ab") * 20 + ["c"], reserved_columns={"site": np.arange(41) // 4})
    for train, test in list_index_pairs(make_splits(CvConfig(holdout=0.3, repeats=5, group="site"), table)):
        assert {row // 4 for row in train}.isdisjoint(row // 4 for row in test)
    with pytest.raises(InputError, match="class 'c' has one row"):
        make_splits(CvConfig(holdout=0.3), table)


@pytest.mark.parametrize("n_rows", [6, 23, 60])
def test_time_series_folds_match_scikit_learn_for_shuffled_rows(n_rows):
    times = np.random.default_rng(0).permutation(n_rows)
    splits = make_splits(CvConfig(time="day", folds=5), make_table(times % 2, reserved_columns={"day": times}))
    actual = [(sorted(times[train]), sorted(times[test])) for train, test in list_index_pairs(splits)]
    assert actual == [(list(train), list(test)) for train, test in TimeSeriesSplit(5).split(times)]


@pytest.mark.parametrize("seed", range(20))
def test_time_series_fold_trains_only_on_earlier_times(seed):
    generator = np.random.default_rng(seed)
    times = generator.permutation(np.repeat(np.arange(7), generator.geometric(0.1, 7)))
    folds = int(generator.integers(1, 7))
    splits = make_splits(CvConfig(time="day", folds=folds), make_table(times % 2, reserved_columns={"day": times}))
    assert len(list_index_pairs(splits)) == folds
    for (train, test), size in zip(list_index_pairs(splits), splits.train_sizes[0], strict=True):
        assert times[train].max() < times[test].min()
        assert len(train) == size == (times < times[test].min()).sum()
    assert len(set(zip(times, splits.groups, strict=True))) == 7
    assert (np.diff(splits.groups[times.argsort()]) >= 0).all()


def get_partitions(splits):
    return [
        frozenset(frozenset(splits.get_test_indices(repeat, fold)) for fold in range(splits.n_folds))
        for repeat in range(len(splits.test_fold))
    ]


@pytest.mark.parametrize("is_detected", [False, True])
@pytest.mark.parametrize(("group_count", "expected_count"), [(3, 1), (4, 6), (6, 10), (40, 10)])
def test_grouped_repeats_are_distinct_partitions(caplog, group_count, expected_count, is_detected):
    groups = np.repeat(np.arange(group_count), 10 + 3 * np.arange(group_count))
    table = make_table(np.arange(len(groups)) % 3 == 0, reserved_columns={"site": groups})
    leakage = SimpleNamespace(groups=groups, times=None, column=None) if is_detected else None
    splits = make_splits(CvConfig(folds=3, repeats=10, group="auto" if is_detected else "site"), table, leakage)
    partitions = get_partitions(splits)
    assert len(partitions) == len(set(partitions)) == expected_count
    assert splits.test_sizes.min() > 0
    assert ("Duplicate partitions are not run" in caplog.text) == (expected_count < 10)


@pytest.mark.parametrize(("group_count", "expected_count"), [(5, 5), (6, 15), (40, 30)])
def test_grouped_holdouts_are_distinct(group_count, expected_count):
    groups = np.arange(120) % group_count
    table = make_table(np.arange(120) // 60, reserved_columns={"site": groups})
    splits = make_splits(CvConfig(holdout=0.2, repeats=30, group="site"), table)
    expected = model_selection.GroupShuffleSplit(999, test_size=0.2, random_state=0).split(groups, groups=groups)
    distinct_test_sets = list(dict.fromkeys(tuple(test) for _, test in expected))
    assert [tuple(test) for _, test in list_index_pairs(splits)] == distinct_test_sets[:expected_count]
    assert splits.description.startswith(f"{expected_count} hold-outs")


@pytest.mark.parametrize("seed", range(3))
def test_grouped_folds_are_stratified_without_scikit_learn_shuffling(monkeypatch, seed):
    class ShuffleBugSplitter(model_selection.StratifiedGroupKFold):
        """As in scikit-learn 1.6 and 1.7, shuffling separates the groups from their class counts."""

        def split(self, X, y, groups):
            y = self.random_state.permutation(y[::4])[groups] if self.shuffle else y
            return super().split(X, y, groups)

    monkeypatch.setattr(model_selection, "StratifiedGroupKFold", ShuffleBugSplitter)
    groups = np.arange(400) // 4
    table = make_table(groups < 10, reserved_columns={"site": groups})
    splits = make_splits(CvConfig(repeats=3, seed=seed, group="site"), table)
    assert [table.labels[test].sum() for _, test in list_index_pairs(splits)] == [4] * 30
