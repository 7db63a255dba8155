"""Test data set discovery in directories and glob patterns, and loading of KEEL partitions."""

import json
import ntpath
import re
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import (
    DataSource,
    DiscoveredDataset,
    discover_datasets,
    discovery,
    is_directory_or_pattern,
    load_partitions,
)
from nnfuse.exceptions import InputError

HEADER = "@relation r\n@attribute x real [0, 9]\n@attribute c {p, q, r}\n@attribute Class {a, b, z}\n@data\n"


def write_files(directory, *discover_names):
    for name in discover_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("x,class\n1.5,a\n2.5,b\n")


def discover_names(location):
    return [dataset.name for dataset in discover_datasets(str(location))]


def test_directory_yields_sorted_data_files_and_logs_others(tmp_path, caplog):
    write_files(tmp_path, "b.csv", "a.arff", "c.data.gz", "README.txt", "c.names", "a-names.txt", ".a.csv", "~$d.xlsx")
    write_files(tmp_path, ".~lock.b.csv#", "study.yaml", "results/study/accuracy.csv")
    with caplog.at_level("INFO", "nnfuse"):
        assert discover_names(tmp_path) == ["a", "b", "c"]
    assert "Skipped README.txt, a-names.txt, c.names, results/, study.yaml." in caplog.text


def test_glob_pattern_selects_matching_files(tmp_path):
    directory = tmp_path / "sets [new]"
    write_files(directory, "a.arff", "b.csv", "c.arff", "d.odd", "README", "more/e.arff", "f[1].csv")
    assert discover_names(directory / "*.arff") == ["a", "c"]
    assert discover_names(directory / "**/*.arff") == ["a", "c", "e"]
    assert discover_names(directory / "*.odd") == ["d"]
    assert [is_directory_or_pattern(str(directory / name)) for name in ("", "*.csv", "f[1].csv", "no.csv")] == [
        1,
        1,
        0,
        0,
    ]
    with pytest.raises(InputError, match="No data file matches"):
        discover_names(directory / "*.xlsx")


def test_duplicate_dataset_names_are_made_unique(tmp_path):
    write_files(tmp_path, "one/a.csv", "one/a.arff", "two/a.csv", "two/b.csv")
    assert discover_names(tmp_path) == ["a.arff", "one-a.csv", "two-a.csv", "b"]


def test_partition_files_form_one_dataset_with_numerically_ordered_folds(tmp_path):
    for name, scheme, folds in [("glass-0-1_vs_2", "10", 10), ("iris", "5dobscv", 5), ("iris", "5", 5)]:
        files = [f"{name}-{scheme}-{fold + 1}{role}.dat" for fold in range(folds) for role in ("tra", "tst")]
        write_files(tmp_path / f"{name}-{scheme}-fold", *files)
    datasets = discover_datasets(str(tmp_path))
    assert [(dataset.name, len(dataset.pairs)) for dataset in datasets] == [
        ("glass-0-1_vs_2", 10),
        ("iris-5", 5),
        ("iris-5dobscv", 5),
    ]
    assert [Path(path).name[-9:] for path in datasets[0].pairs[-1]] == ["10tra.dat", "10tst.dat"]
    assert discover_datasets(str(tmp_path / "iris-5-fold"))[0].name == "iris"
    Path(datasets[0].pairs[2].test_path).unlink()
    with pytest.raises(InputError, match=r"10-3tst\.dat is not in the same directory"):
        discover_datasets(str(tmp_path))


def write_partitions(directory, seed, is_exact_partition):
    """Write four folds of shuffled rows with many duplicates, a singleton category and a singleton class."""
    rng = np.random.default_rng(seed)
    rows = [f"{rng.integers(4)}.5, {rng.choice(['p', 'r', '?'])}, {rng.choice(['b', 'z'])}" for _ in range(39)]
    rows = np.array([*rows, "?, q, a"])
    directory.mkdir()
    for number, test in enumerate(np.array_split(rng.permutation(40), 4), start=1):
        training = rows[rng.permutation(np.setdiff1d(np.arange(40), test))]
        if not is_exact_partition:
            training, test = [*training[3:], *rows[test[:2]], "7.5, p, b"], [*test, 0]
        (directory / f"set-4-{number}tra.dat").write_text(HEADER + "\n".join(training))
        (directory / f"set-4-{number}tst.dat").write_text(HEADER + "\n".join(rows[test]))


def format_rows(table, rows):
    categories = [*table.features[1].categories, "?"]
    return [
        f"{x:g}, {categories[int(np.nan_to_num(c, nan=-1))]}, {table.classes[label]}".replace("nan", "?")
        for (x, c), label in zip(table.values[rows], table.labels[rows], strict=True)
    ]


@pytest.mark.parametrize("is_exact_partition", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_each_fold_has_exactly_the_rows_of_its_files(tmp_path, seed, is_exact_partition):
    write_partitions(tmp_path / "set", seed, is_exact_partition)
    (dataset,) = discover_datasets(str(tmp_path / "set"))
    table, folds = load_partitions(DataSource(""), dataset)
    for fold, pair in zip(folds, dataset.pairs, strict=True):
        for rows, path in zip(fold, pair, strict=True):
            assert format_rows(table, rows) == Path(path).read_text().removeprefix(HEADER).split("\n")
        assert len({*fold.train_indices, *fold.test_indices}) == len(fold.train_indices) + len(fold.test_indices)
    assert (table.classes, table.features[1].categories) == (("a", "b", "z"), ("p", "q", "r"))
    if is_exact_partition:
        assert_array_equal(np.concatenate([fold.test_indices for fold in folds]), np.arange(len(table.labels)))


def test_partition_accuracy_equals_mean_of_holdout_runs(cli, tmp_path):
    write_partitions(tmp_path / "set", 0, is_exact_partition=False)

    def run_accuracies(dataset, cv=""):
        Path("study.yaml").write_text(f"dataset: {dataset}\nclassifier: knn\nk: [1, 3, 4]\n{cv}")
        cli("run", "study.yaml", "--no-report", "-j", 1)
        return pd.read_csv("results/study/accuracy.csv")["accuracy"]

    separate_accuracies = [
        run_accuracies(f"set/set-4-{n}tra.dat", f"cv: {{test: set/set-4-{n}tst.dat, group: none}}")
        for n in (1, 2, 3, 4)
    ]
    assert run_accuracies("set/").tolist() == pytest.approx(np.mean(separate_accuracies, axis=0), abs=2e-6)


def test_describe_summarizes_each_dataset(cli, tmp_path):
    write_partitions(tmp_path / "set", 0, is_exact_partition=True)
    write_files(tmp_path, "a.csv", "README.txt")
    for arguments in (["."], ["README.txt", "a.csv", *sorted(Path("set").iterdir())]):
        summaries = json.loads(cli("describe", *arguments, "--json").stdout)
        assert [(summary["name"], summary["rows"]) for summary in summaries] == [("a", 2), ("set", 40)]
    Path("b.csv").write_text("x,class\n")
    result = cli("describe", "iris", "*.csv", status=2)
    assert re.search(r"iris .* 150 +4 +0 +3 +0 +1.0\s+a +class +2 ", result.stdout)
    assert "b.csv has no rows" in result.stderr


def test_init_accepts_directory(cli, tmp_path):
    write_partitions(tmp_path / "set", 0, is_exact_partition=True)
    assert "path: set " in cli("init", "set/").stdout
    assert "set" in cli("run", "set.yaml", "--dry-run").output


class AbsoluteWindowsPath(PureWindowsPath):
    def absolute(self):
        return self

    expanduser = resolve = absolute


def test_datasets_on_two_windows_drives_get_distinct_names(monkeypatch):
    datasets = [
        DiscoveredDataset("a", r"C:\data\a.csv"),
        DiscoveredDataset("a", r"D:\data\a.csv"),
        DiscoveredDataset("b", r"D:\b.csv"),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "Path", AbsoluteWindowsPath)
        patch.setattr("os.path.commonpath", ntpath.commonpath)
        names = [dataset.name for dataset in discovery._make_names_unique(datasets)]
    assert names == ["C-data-a.csv", "D-data-a.csv", "b"]


def test_init_writes_absolute_path_for_another_windows_drive(monkeypatch):
    from nnfuse.cli import init
    from nnfuse.config import yaml_tree

    with monkeypatch.context() as patch:
        patch.setattr(init, "Path", AbsoluteWindowsPath)
        patch.setattr(yaml_tree, "Path", AbsoluteWindowsPath)
        patch.setattr("os.path.relpath", ntpath.relpath)
        (line,) = init._format_reader_options(DataSource(r"D:\a.csv"), AbsoluteWindowsPath(r"C:\study"))
    assert "D:" in line
