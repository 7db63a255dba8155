"""Parsing, validation and serialisation of configs."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

import nnfuse
from nnfuse.exceptions import InputError, format_suggestion
from nnfuse.experiment.plan import make_plan

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@pytest.fixture
def plan_config(write_file):
    return lambda text, *overrides: make_plan(write_file("study.yaml", f"dataset: iris\n{text}"), overrides)


@pytest.fixture
def get_config_error(cli, write_file):
    def run_invalid_config(text, *options):
        message = cli("run", write_file("study.yaml", text), *options, status=2).stderr
        assert not Path("results").exists()
        return message

    return run_invalid_config


def get_variant_keys(study_plan):
    return [(variant.label, variant.metric, variant.k) for variant in study_plan.variants]


def test_omitted_keys_take_defaults(plan_config):
    actual_plan = plan_config("")
    assert get_variant_keys(actual_plan) == [("knn", "euclidean", "5")]
    assert (
        actual_plan.config.name,
        actual_plan.config.cv.folds,
        actual_plan.config.cv.repeats,
        actual_plan.config.cv.seed,
    ) == ("study", 10, 1, 0)


@pytest.mark.parametrize(
    ("raw_value", "expected_k_values"),
    [
        ("1..4", "1 2 3 4"),
        ("1..8 step 3", "1 4 7"),
        ("[1..2, 9, sqrt]", "1 2 9 sqrt"),
        ("[3, 3.0, '3', 03]", "3"),
        ("010", "10"),
    ],
)
def test_ranges_and_lists_expand_to_distinct_values(plan_config, raw_value, expected_k_values):
    assert [k for *_, k in get_variant_keys(plan_config(f"k: {raw_value}"))] == expected_k_values.split()


def test_fractional_range_has_no_rounding_drift(plan_config):
    assert plan_config("label_noise: 0..0.3 step 0.1").config.label_noise == (0, 0.1, 0.2, 0.3)


def test_scientific_notation_is_parsed_as_float(plan_config):
    (variant,) = plan_config("metric: {name: vdm, width: 1e-3}").variants
    assert variant.method.parameters["metric"] == {"name": "vdm", "width": 0.001}


def test_yaml_implicit_typing_is_not_applied(plan_config, write_file, get_config_error):
    write_file("d.csv", "no,x\n" + "".join(f"{'ab'[row % 2]},{row * 1.5}\n" for row in range(30)))
    assert make_plan(write_file("c.yaml", "dataset: {path: d.csv, target: no}")).datasets["d"].table.target_name == "no"
    assert plan_config("cv: {seed: 010}").config.cv.seed == plan_config("seed: 010").config.cv.seed == 10
    assert "write 1..30" in get_config_error("dataset: iris\nk: 1:30")


def test_names_ignore_case_and_separators(plan_config):
    actual_plan = plan_config("Metric: [Euclidean, City Block, manhattan]\nclassifier: KNN_PSO")
    assert get_variant_keys(actual_plan) == [("knn-pso", "euclidean", "5"), ("knn-pso", "manhattan", "5")]


def test_list_valued_metric_argument_is_swept(plan_config):
    assert [metric for _, metric, _ in get_variant_keys(plan_config("metric: {name: minkowski, p: [3, 4]}"))] == [
        "minkowski(p=3)",
        "minkowski(p=4)",
    ]


def test_metric_label_omits_unvaried_default_argument(plan_config):
    assert [metric for _, metric, _ in get_variant_keys(plan_config("metric: [minkowski, l1]"))] == [
        "minkowski",
        "manhattan",
    ]


@pytest.mark.parametrize(
    ("word", "valid_names", "expected_match"),
    [
        ("train_size", "iterations ties", None),
        ("resample", "sample scale", None),
        ("precision", "predictions", None),
        ("z", "k p", None),
        ("sampel", "sample scale", "sample"),
        ("ｉｒｉｓ", "iris wine", "iris"),
        ("irsi", "iris wine", "iris"),
        ("mahal", "manhattan mahalanobis", "mahalanobis"),
        ("Euclidian", "euclidean normalized-euclidean", "euclidean"),
    ],
)
def test_suggestion_requires_close_match(word, valid_names, expected_match):
    expected = (
        f"Did you mean '{expected_match}'?" if expected_match else f"Choose from: {', '.join(valid_names.split())}."
    )
    assert format_suggestion(word, valid_names.split()) == expected


def test_control_resolves_to_label_or_swept_component(cli, write_file, plan_config):
    assert plan_config("metric: [l1, l2]\ncontrol: Manhattan").config.control == "manhattan"
    config = write_file("c.yaml", "dataset: iris\nclassifier: [knn, {name: knn, k: 1, label: '1: nn'}]\ncv: 2")
    cli("run", config, "--control", "1: nn", "--decimals", 0, "--verbose", "--no-report")
    record = json.loads(Path("results/c/run.json").read_text())
    assert (record["control"], record["decimals"]) == ("1: nn", 0)


def test_entries_inherit_and_override_supported_parameters(plan_config):
    actual_plan = plan_config(
        "k: 1..3\ntune: [k]\nweights: dudani\nscale: robust\nclassifier:\n- knn\n- {name: knn, label: one, k: 1}\n"
        "- {name: local-mean, tune: []}\n- {name: fused, metric: [l1, l2], tune: [metric, k]}"
    )
    assert get_variant_keys(actual_plan) == [
        ("knn", "euclidean", "tuned"),
        ("one", "euclidean", "1"),
        *[("local-mean", "euclidean", k) for k in "123"],
        ("fused", "tuned", "tuned"),
    ]
    params = [json.loads(variant.params) for variant in actual_plan.variants]
    assert params[0] == {"scale": "robust", "ties": "nearest", "weights": "dudani"}
    assert "weights" not in params[2]


def test_anchors_and_merge_keys_are_expanded(plan_config):
    actual_plan = plan_config("classifier:\n- &base {name: knn, k: 2}\n- {<<: *base, label: other, metric: cosine}")
    assert get_variant_keys(actual_plan) == [("knn", "euclidean", "2"), ("other", "cosine", "2")]


@pytest.mark.parametrize(
    ("text", "assignment", "expected"),
    [
        ("K: 3", "k=[1, 2]", [("knn", "euclidean", "1"), ("knn", "euclidean", "2")]),
        ("classifier: fused", "classifier.k=7", [("fused", "euclidean", "7")]),
        ("classifier: [knn, fused]", "classifier.1.k=7", [("knn", "euclidean", "5"), ("fused", "euclidean", "7")]),
        ("classifier: [knn, fused]", "classifier.knn.k=7", [("knn", "euclidean", "7"), ("fused", "euclidean", "5")]),
        ("classifier: [knn, fused]", "classifier.k=7", [("knn", "euclidean", "7"), ("fused", "euclidean", "7")]),
        ("metric: minkowski", "metric.p=4", [("knn", "minkowski(p=4)", "5")]),
    ],
)
def test_override_assigns_key_path(plan_config, text, assignment, expected):
    assert get_variant_keys(plan_config(text, assignment)) == expected


def test_override_preserves_sibling_keys(plan_config):
    cv = plan_config("cv: {folds: 4, seed: 3}", "cv.repeats=2").config.cv
    assert (cv.folds, cv.repeats, cv.seed) == (4, 2, 3)
    cv = plan_config("cv: loo", "cv.seed=2").config.cv
    assert (cv.kind, cv.seed) == ("loo", 2)


def test_paths_are_relative_to_their_source(blobs, write_file):
    config = write_file("configs/c.yaml", "dataset: ../blobs.csv")
    assert make_plan(config).config.to_json()["dataset"] == [{"path": "../blobs.csv"}]
    assert make_plan(config, ["dataset=blobs.csv"]).config.to_json()["dataset"] == [{"path": "../blobs.csv"}]


def test_all_errors_are_reported_together(get_config_error):
    message = get_config_error(
        "dataset: [glas, {path: iris, target: nothing}]\nmetirc: cosine\nmetric: cosin\nk: 3\nk: 4\n"
        "classifier:\n  - knnn\n  - name: knn\n    wieghts: dudani\nscores: [acuracy]\ntune: [kk]\n",
        *("--set", "scale=standart"),
    )
    for location, word in [
        ("line 1", "'glass'"),
        ("line 1", "nothing"),
        ("line 2", "'metric'"),
        ("line 3", "'cosine'"),
        ("line 5", "twice (also on line 4)"),
        ("line 7", "'knn'"),
        ("line 9", "'weights'"),
        ("line 10", "'accuracy'"),
        ("line 11", "'k'"),
        ("--set scale=standart", "'standard'"),
    ]:
        assert any(f"{location}:" in line and word in line for line in message.splitlines()), (location, word, message)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("k: 1, 3", "write [1, 3]"),
        ("k: 9..1", "is empty"),
        ("k: []", "empty list"),
        ("k:", "no value"),
        ("k: [[1, 2]]", "flat list"),
        ("k: 0", "positive integer"),
        ("tune: [k]", "no list of values"),
        ("width: 0.2\nmetric: vdm", "{name: vdm, width: ...}"),
        ("classifier: {name: knn, particles: 3}", "knn does not take particles. It takes: metric"),
        ("folds: 5", "cv: {folds: ...}"),
        ("cv: {folds: 1}", "folds must be"),
        ("cv: {column: a, folds: 3}", "cannot have both"),
        ("cv: {test: absent.csv}", "no file 'absent.csv'"),
        ("cv: holdout", "loo"),
        ("cv: {holdout: 20}", "as in 0.2 or 20%"),
        ("cv: {holdout: 0.2, folds: 3}", "cannot have both"),
        ("cv: {time: day, repeats: 3}", "cannot have both"),
        ("cv: {folds: loo, group: auto}", "does not support groups"),
        ("cv: {time: day, group: site}", "does not support groups"),
        ("holdout: 0.2", "cv: {holdout: ...}"),
        ("positive: setosa", "dataset: {path: FILE, positive: ...}"),
        ("train_size: [0.5, 50]", "at most 1"),
        ("train_size: 0.5\ncv: loo", "not leave-one-out"),
        ("control: fused", "Choose from: knn."),
        ("decimals: 9", "from 0 to 6"),
        ("resample: true", "Choose from"),
        ("label_noise: 20", "from 0 to 1"),
        ("k: [1, 2\nmetric: cosine", "Close the bracket"),
        ("\tk: 3", "not tabs"),
        ("```", "Markdown fence"),
        ("k: !!python/name:os.getcwd ''", "tags are not supported"),
        ("k: &a [*a]", "no complete anchor"),
        ("classifier: [{name: knn, label: x}, {name: fused, label: x}]", "another classifier"),
        ("classifier: [{name: knn, k: 1..3, tune: k}, {name: knn, k: 1..5, tune: k}]", "Give it a label"),
    ],
)
def test_error_names_line_and_correction(get_config_error, text, expected_message):
    message = get_config_error(f"dataset: iris\n{text}")
    assert expected_message in message
    assert "line 2" in message


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs a data set"),
        ("{dataset: iris, cv: 151}", "too few for 151 folds"),
        ("a,b\n1,2", "not a config"),
        ("\0\1", "study.yaml"),
    ],
)
def test_invalid_document_is_rejected(get_config_error, text, expected_message):
    assert expected_message in get_config_error(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_read(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("name: Étude\r\ndataset: iris\r\nk:\u00a03\r\n".encode(encoding))
    actual_plan = make_plan(tmp_path / "c.yaml")
    assert (actual_plan.config.name, get_variant_keys(actual_plan)) == ("Étude", [("knn", "euclidean", "3")])


def test_serialized_config_reproduces_plan(plan_config):
    first = plan_config(
        "k: 1..3\ntune: [k]\nlabel_noise: [0, 0.1]\nmetric: [l1, {name: minkowski, p: 4}]\ncv: loo\nseed: 4\n"
        "classifier: [fused, {name: sklearn.neural_network.MLPClassifier, hidden_layer_sizes: [[3, 2]]}]"
    )
    second = make_plan(json.loads(json.dumps(first.config.to_json())))
    assert (second.variants, second.config.cv) == (first.variants, first.config.cv)


def test_random_config_gives_plan_or_input_error(write_file):
    generator = random.Random(0)
    keys = "name dataset classifier metric k tune cv scores label_noise seed label path target folds group test p <<"
    keys = f"prepare rule costs train_size control {keys} time holdout positive"
    fragment = "iris knn loo k l1 3 0 -1 1..3 1..2..3 1e999 nan '' ~ . a.b ² sklearn.svm.SVC [] {} *a é " + "x" * 300

    def generate_value(depth):
        kind, size = generator.randrange(4 if depth else 1), generator.randint(1, 3)
        if kind < 2:
            return generator.choice(fragment.split())
        if kind == 2:
            return f"[{', '.join(generate_value(depth - 1) for _ in range(size))}]"
        return f"{{{', '.join(f'{key}: {generate_value(depth - 1)}' for key in generator.sample(keys.split(), size))}}}"

    plan_count = 0
    for _ in range(600):
        text = "".join(
            f"{key}: {generate_value(2)}\n" for key in generator.sample(keys.split()[:15], generator.randint(0, 3))
        )
        key_path = ".".join(generator.choices([*keys.split(), "0"], k=generator.randint(1, 3)))
        config = write_file("c.yaml", text if "dataset:" in text else f"dataset: &a iris\n{text}")
        with suppress(InputError):
            plan_count += bool(
                make_plan(config, [f"{key_path}={generate_value(1)}"] * generator.randrange(2)).configuration_count
            )
    assert 0 < plan_count < 600


def test_python_mapping_is_validated():
    with pytest.raises(InputError, match="Did you mean 'cosine'"):
        nnfuse.run({"dataset": "iris", "metric": "cosin", "k": range(1, 3)})


@pytest.mark.parametrize("config", sorted(CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_config_is_valid(cli, config):
    assert "to run" in cli("run", config, "--dry-run").stdout
    assert not list(Path().iterdir())
