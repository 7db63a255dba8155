"""Detection of subject, serial and duplicate leakage, and of train/test overlap."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nnfuse.data import DataSource, load_table, load_test_table
from nnfuse.data.targets import RegressionTarget
from nnfuse.model_selection.leakage import detect_leakage, detect_train_test_overlap
from nnfuse.model_selection.leakage.evidence import QUERY_COUNT
from nnfuse.search import Index
from tests.model_selection import independent_data


@pytest.fixture
def load_frame(tmp_path):
    """Return a function that loads a data frame through a CSV file, with `label` as the target."""

    def load_via_csv(frame, **options):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        return load_table(DataSource(str(tmp_path / "rows.csv"), target="label", **options))

    return load_via_csv


@pytest.fixture
def detect_in_frame(load_frame):
    """Return a function that runs `detect_leakage` on a data frame."""
    return lambda frame, **options: detect_leakage(load_frame(frame, **options))


def make_noise_frame(n_rows, width=5, seed=0):
    """Generate independent Gaussian features with random labels."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.normal(size=(n_rows, width))).add_prefix("x").round(5)
    return frame.assign(label=generator.choice(["a", "b"], n_rows))


def make_subject_frame(subject_count=40, rows_per_subject=5, noise_scale=0.1):
    """Generate clusters of similar rows. The frame's index is the subject."""
    frame = make_noise_frame(subject_count).loc[np.arange(subject_count).repeat(rows_per_subject)]
    frame.iloc[:, :-1] += (
        noise_scale * make_noise_frame(subject_count * rows_per_subject, seed=1).iloc[:, :-1].to_numpy()
    )
    return frame


def make_random_walk_frame(n_rows=600):
    """Generate random-walk features, with the label changing every 25 rows."""
    frame = make_noise_frame(n_rows)
    frame.iloc[:, :-1] = frame.iloc[:, :-1].cumsum()
    return frame.assign(label=np.where(np.arange(n_rows) // 25 % 2, "a", "b"))


def shuffle_rows(frame):
    """Return the rows of `frame` in a seeded random order."""
    return frame.sample(frac=1, random_state=0)


def assert_same_groups(groups, expected):
    """Assert that two codings define the same partition."""
    np.testing.assert_array_equal(pd.factorize(np.asarray(groups))[0], pd.factorize(np.asarray(expected))[0])


@pytest.mark.parametrize("kind", independent_data.GENERATORS)
def test_independent_rows_give_no_finding(detect_in_frame, kind):
    assert [
        seed for seed in range(8) if detect_in_frame(independent_data.GENERATORS[kind](np.random.default_rng(seed)))
    ] == []


def test_full_factorial_design_gives_no_finding(detect_in_frame):
    frame = pd.MultiIndex.from_product([["lo", "mid", "hi"], range(5), range(5), list("zyx")]).to_frame(index=False)
    assert not detect_in_frame(frame.add_prefix("x").assign(label=np.where(frame[1] > frame[2], "a", "b")))


def test_feature_derived_from_date_is_not_temporal_dependence(detect_in_frame):
    days = np.random.default_rng(0).integers(0, 3000, 400)
    assert not detect_in_frame(
        make_noise_frame(400, 1).assign(joined=pd.Timestamp("2010-01-01") + pd.to_timedelta(days, "D"), age=-days)
    )


def test_stem_equal_to_nominal_feature_is_not_a_subject(detect_in_frame):
    states = [a + b for a, b in np.random.default_rng(0).choice(list("ABCDE"), (500, 2))]
    assert not detect_in_frame(
        make_noise_frame(500, 2).assign(state=states, id=[f"{state}-{row}" for row, state in enumerate(states)])
    )


@pytest.mark.parametrize(
    ("column", "template", "options"),
    [
        ("patient_id", "{subject}", {}),
        ("Speaker", "{subject}", {}),
        ("subject#", "{subject}", {"drop": "subject#"}),
        ("patient_id", "{subject}", {"keep": "patient_id"}),
        ("tag", "v{subject}", {}),
        ("key", "{subject}_{visit}", {}),
        ("key", "lab_R01_S{subject:02}_{visit}", {}),
        ("key", "P{subject}V{visit}", {}),
        ("key", "scan{row}-p{subject}.png", {}),
        ("key", "{subject}-{half}-{visit}", {}),
    ],
)
def test_subjects_are_detected_in_shuffled_rows(detect_in_frame, column, template, options):
    frame = make_subject_frame(rows_per_subject=6)
    frame["x0"] += 0.5 * (np.arange(240) % 6 // 3)  # the two halves of a subject's visits differ
    names = [
        template.format(subject=subject, visit=row % 6, half=row % 6 // 3, row=row)
        for row, subject in enumerate(frame.index)
    ]
    frame = shuffle_rows(frame.assign(**{column: names}))
    finding = detect_in_frame(frame, **options)
    assert (finding.kind, finding.is_strong) == ("subjects", True)
    assert column in finding.description
    assert_same_groups(finding.groups, frame.index)


def make_panel_frame(subject_count=40, period_count=6):
    """Generate a panel whose features and labels are noise. Only the key (`code`, `round`) identifies its subjects."""
    codes = np.random.default_rng(2).choice(9000, subject_count, replace=False).repeat(period_count)
    frame = make_noise_frame(len(codes))
    return frame.assign(code=codes, round=np.arange(len(codes)) % period_count)


def draw_subject_attribute(codes, value_count, seed=0):
    """Draw one random integer below `value_count` for each distinct code, and return it for each row."""
    indices = pd.factorize(codes)[0]
    return np.random.default_rng(seed).integers(value_count, size=indices.max() + 1)[indices]


@pytest.mark.parametrize(
    ("transform", "evidence"),
    [
        (lambda frame: frame, "forms a key with 'round'"),
        (lambda frame: frame.assign(code="B" + frame["code"].astype(str)), "forms a key with 'round'"),
        (lambda frame: frame.sample(frac=0.8, random_state=1), "forms a key with 'round'"),
        (lambda frame: frame.assign(label=frame["code"] > frame["code"].median()), "forms a key with 'round'"),
        (lambda frame: frame.assign(weight=draw_subject_attribute(frame["code"], 300)), "forms a key with 'round'"),
        (
            lambda frame: frame.drop(columns="round").assign(label=draw_subject_attribute(frame["code"], 2)),
            "determines the target",
        ),
        (
            lambda frame: frame.drop(columns="round").assign(
                maker=draw_subject_attribute(frame["code"], 4, seed=1),
                size=draw_subject_attribute(frame["code"], 3, seed=2),
                label=np.where(frame["x0"] > 1.2, 0, draw_subject_attribute(frame["code"], 3)),
            ),
            "determines 'maker' and 'size'",
        ),
    ],
    ids=["number", "text", "unbalanced", "numbered by class", "diverse attribute", "target", "attributes"],
)
def test_subjects_are_detected_from_structure(detect_in_frame, transform, evidence):
    frame = shuffle_rows(transform(make_panel_frame()))
    finding = detect_in_frame(frame)
    assert (finding.kind, finding.is_strong, finding.column) == ("subjects", True, "code")
    assert evidence in finding.description
    assert_same_groups(finding.groups, frame["code"])


def test_few_subjects_over_many_years_are_detected(detect_in_frame):
    frame = make_panel_frame(6, 30).rename(columns={"round": "year"})
    assert detect_in_frame(frame.assign(year=frame["year"] + 1980)).column == "code"


def test_subject_is_detected_in_the_middle_of_a_wide_table(detect_in_frame):
    counts = pd.DataFrame(np.random.default_rng(0).poisson(20, (240, 600))).add_prefix("count")
    frame = make_panel_frame()
    frame = pd.concat([counts.iloc[:, :300], frame[["code", "round"]], counts.iloc[:, 300:], frame["label"]], axis=1)
    assert detect_in_frame(frame).column == "code"


def test_subjects_are_detected_for_a_numeric_target(load_frame):
    table = load_frame(make_panel_frame())
    table = replace(table, target=RegressionTarget(np.random.default_rng(0).normal(size=table.row_count)))
    assert detect_leakage(table).column == "code"


@pytest.mark.parametrize("level", ["code", "school"])
def test_nested_level_that_determines_the_target_is_selected(detect_in_frame, level):
    frame = make_panel_frame(200, 4)
    frame["school"] = 7 * draw_subject_attribute(frame["code"], 25)
    frame = frame.assign(
        size=draw_subject_attribute(frame["school"], 5, seed=1),
        region=draw_subject_attribute(frame["school"], 5, seed=2),
        label=draw_subject_attribute(frame[level], 2, seed=3),
    )
    assert detect_in_frame(frame).column == level


def test_measurement_with_derived_columns_is_not_a_subject(detect_in_frame):
    ages = np.random.default_rng(0).integers(18, 70, 600)
    frame = make_noise_frame(600).assign(age=ages, squared=ages**2, decade=ages // 10, label=ages > 40)
    assert not detect_in_frame(frame)


def test_bands_of_a_measurement_are_not_subjects(detect_in_frame):
    frame = make_noise_frame(600, 1)
    assert not detect_in_frame(frame.assign(band="b" + (frame["x0"].rank() // 20).astype(str)))


def test_axis_of_a_grid_is_not_a_subject(detect_in_frame):
    frame = pd.MultiIndex.from_product([range(40), range(12)], names=["age", "dose"]).to_frame(index=False)
    response = frame["age"] / 10 + frame["dose"] / 4 + make_noise_frame(480)["x0"] / 3
    assert not detect_in_frame(shuffle_rows(frame.assign(response=response, label=response > 3)))


def test_grid_in_two_sorted_parts_gives_no_finding(detect_in_frame):
    frame = pd.MultiIndex.from_product([range(size) for size in (3, 3, 2, 3, 4, 2)]).to_frame(index=False)
    frame = frame.add_prefix("a").assign(label=(frame[0] == frame[1]) | (frame[4] == 0))
    is_test_row = np.random.default_rng(0).random(len(frame)) < 0.7
    assert not detect_in_frame(pd.concat([frame[~is_test_row], frame[is_test_row]]))


@pytest.mark.parametrize("template", ["{year}-10-{level:02}", "{year}-10-{level:02} b{row}", "{word} {suffix}"])
def test_parts_of_dates_and_names_are_not_stems(detect_in_frame, template):
    generator = np.random.default_rng(0)
    levels, suffixes = (
        generator.integers(1, 9, 300),
        ["Airport", "Field", "Intl", "Heliport", "Base", "Strip", "Regional", "County"],
    )
    names = [
        template.format(
            year=generator.integers(1700, 2000),
            level=level,
            row=row,
            word="".join(generator.choice(list("abcdefgh"), 8)).title(),
            suffix=suffixes[level - 1],
        )
        for row, level in enumerate(levels)
    ]
    assert not detect_in_frame(make_noise_frame(300, 1).assign(size=levels + generator.random(300) / 2, birth=names))


def test_predictive_dropped_identifier_gets_advice_unless_features_identify_it(detect_in_frame):
    stores = np.random.default_rng(0).integers(30, size=600)
    frame = make_noise_frame(600).assign(store_id=stores, label=stores % 2)
    assert "--keep store_id" in detect_in_frame(frame).feature_advice
    frame = make_subject_frame()
    assert detect_in_frame(frame.assign(unit_id=frame.index)).feature_advice == ""


def test_row_without_identifier_forms_singleton_group(detect_in_frame):
    frame = make_subject_frame()
    finding = detect_in_frame(frame.assign(patient_id=frame.index.where(frame.index > 1)))
    assert finding.groups.max() + 1 == 38 + 10
    assert finding.column is None  # cv.group rejects a column with missing values


def test_minority_of_repeated_subjects_is_detected(detect_in_frame):
    frame = pd.concat([make_subject_frame(30, 2), make_noise_frame(400, seed=5).set_axis(range(100, 500))])
    assert_same_groups(detect_in_frame(frame.assign(patient_id=frame.index)).groups, frame.index)


@pytest.mark.parametrize("order", ["by subject", "by class"])
@pytest.mark.parametrize(("subject_count", "rows_per_subject", "noise_scale"), [(60, 6, 0.1), (40, 80, 0.2)])
def test_blocks_do_not_split_consecutive_subjects_without_identifier(
    detect_in_frame, order, subject_count, rows_per_subject, noise_scale
):
    frame = make_subject_frame(subject_count, rows_per_subject, noise_scale)
    frame = frame.sort_values("label", kind="stable") if order == "by class" else frame
    finding = detect_in_frame(frame)
    assert (finding.kind, finding.is_strong) == ("order", True)
    assert frame.assign(block=finding.groups).groupby(level=0)["block"].nunique().max() == 1
    assert pd.crosstab(finding.groups, frame["label"].to_numpy()).to_numpy().all()


@pytest.mark.parametrize("reorder", [shuffle_rows, lambda frame: frame[::-1]])
@pytest.mark.parametrize(
    ("column", "times"),
    [
        ("taken", pd.date_range("2024-01-01", periods=600, freq="h")),
        ("taken", pd.date_range("2024-01-01", periods=600, freq="h").strftime("%d/%m/%Y")),
        ("time", 1_700_000_000 + 60 * np.arange(600)),
    ],
)
def test_time_column_is_detected_in_any_row_order(detect_in_frame, reorder, column, times):
    frame = reorder(make_random_walk_frame().assign(**{column: times}))
    finding = detect_in_frame(frame)
    assert (finding.kind, finding.is_strong, finding.column) == ("time", True, column)
    assert (np.diff(finding.times[np.argsort(frame.index)]) >= 0).all()


def test_date_components_are_not_sort_keys(detect_in_frame):
    times = pd.date_range("2023-12-20", periods=600, freq="h")
    assert detect_in_frame(
        make_random_walk_frame().assign(year=times.year, month=times.month, day=times.day, hour=times.hour)
    ).is_strong


def test_evenly_spaced_column_is_detected_as_time(detect_in_frame):
    assert detect_in_frame(make_random_walk_frame().assign(elapsed=np.arange(600) * 0.25)).column == "elapsed"


def test_sequential_classes_use_blocks_instead_of_time_series_folds(detect_in_frame):
    frame = make_random_walk_frame().assign(
        label=np.repeat(list("abc"), 200), taken=pd.date_range("2024-01-01", periods=600)
    )
    finding = detect_in_frame(frame)
    assert finding.times is None
    assert pd.crosstab(finding.groups, frame["label"]).to_numpy().all()


def test_slight_serial_dependence_is_weak_evidence(detect_in_frame):
    finding = detect_in_frame(pd.concat([make_subject_frame(50, 2), make_noise_frame(300, seed=5)]))
    assert (finding.kind, finding.is_strong) == ("order", False)


@pytest.mark.parametrize(
    "duplicate_rows",
    [
        lambda frame: pd.concat([frame, frame]),
        lambda frame: frame.sample(frac=1, replace=True, random_state=0),
        lambda frame: pd.concat([frame, *[frame[:10].assign(label="rare")] * 10])[10:],
    ],
    ids=["joined twice", "bootstrapped", "oversampled"],
)
@pytest.mark.parametrize("coarse_features", [0, 4])
def test_duplicates_are_detected(detect_in_frame, duplicate_rows, coarse_features):
    frame = make_noise_frame(300)
    frame.iloc[:, :coarse_features] = np.sign(frame.iloc[:, :coarse_features])
    frame = shuffle_rows(duplicate_rows(frame))
    finding = detect_in_frame(frame)
    assert (finding.kind, finding.is_strong) == ("copies", True)
    assert_same_groups(finding.groups, frame.index)


def make_survey_frame(n_rows):
    """Generate an age and 10 binary responses, so that all rows have near-duplicates and some repeat by chance."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.random((n_rows, 10)) < 0.2).astype(int).add_prefix("q")
    return frame.assign(
        age=generator.integers(20, 60, n_rows), label=generator.choice(["a", "b"], n_rows, p=[0.93, 0.07])
    )


def oversample_minority(frame):
    """Append `len(frame)` rows drawn with replacement from class "b"."""
    return pd.concat([frame, frame[frame["label"] == "b"].sample(len(frame), replace=True, random_state=0)])


@pytest.mark.parametrize("duplicate_rows", [oversample_minority, lambda frame: pd.concat([frame, frame])])
def test_discrete_duplicates_are_detected_from_counts(detect_in_frame, duplicate_rows):
    assert not detect_in_frame(make_survey_frame(3000))
    finding = detect_in_frame(shuffle_rows(duplicate_rows(make_survey_frame(3000))))
    assert (finding.kind, finding.is_strong) == ("copies", True)


def test_replicated_design_gives_no_finding(detect_in_frame):
    frame = pd.MultiIndex.from_product([range(4)] * 4).to_frame(index=False).add_prefix("x")
    assert not detect_in_frame(
        shuffle_rows(pd.concat([frame.assign(label=np.where(frame["x0"] > frame["x1"], "a", "b"))] * 3))
    )


def test_small_finite_support_is_weak_evidence(detect_in_frame):
    assert not detect_in_frame(make_noise_frame(20).sample(1000, replace=True, random_state=0)).is_strong


def test_duplicate_with_different_identifier_joins_original_group(detect_in_frame):
    frame = make_subject_frame()
    frame = frame.assign(patient_id=frame.index)
    frame = pd.concat([frame, frame[:50].assign(patient_id=frame.index[:50] + 100)])
    assert_same_groups(detect_in_frame(frame).groups, frame.index)


def test_query_count_is_bounded(detect_in_frame, monkeypatch):
    query_counts, search = [], Index.find_nearest
    monkeypatch.setattr(
        Index, "find_nearest", lambda self, rows, *args: query_counts.append(len(rows)) or search(self, rows, *args)
    )
    detect_in_frame(make_noise_frame(20_000, 2).assign(id=[f"r{row // 2}_{row}" for row in range(20_000)]))
    assert sum(query_counts) == QUERY_COUNT


@pytest.fixture
def detect_overlap(load_frame, tmp_path):
    """Return a function that runs `detect_train_test_overlap` on two data frames."""

    def compare_frames(training, test_frame):
        test_frame.to_csv(tmp_path / "tests.csv", index=False)
        training_table = load_frame(training)
        return detect_train_test_overlap(
            training_table, load_test_table(DataSource(str(tmp_path / "tests.csv")), training_table)
        )

    return compare_frames


def test_train_test_overlap_is_reported_only_above_chance(detect_overlap):
    continuous = make_noise_frame(600)
    discrete = continuous.round()
    assert not detect_overlap(continuous[:400], continuous[400:])
    assert not detect_overlap(discrete[:400], discrete[400:])
    assert detect_overlap(continuous[:400], continuous[200:400]).is_strong
    assert detect_overlap(discrete[:400], discrete[200:400]).is_strong
    assert (overlap := detect_overlap(continuous[:400], continuous[380:580])).overlap_fraction == 0.1
    assert not overlap.is_strong


def test_oversampling_before_split_is_strong_overlap(detect_overlap):
    frame = shuffle_rows(pd.concat([make_noise_frame(500), *[make_noise_frame(8, seed=1).assign(label="rare")] * 10]))
    assert detect_overlap(frame[:400], frame[400:]).is_strong
    frame = shuffle_rows(oversample_minority(make_survey_frame(3000)))
    assert detect_overlap(frame[:4000], frame[4000:]).is_strong


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("response", ["additive", "xor", "interaction"])
def test_factor_of_factorial_design_is_not_a_subject(detect_in_frame, response, is_shuffled):
    dose, heat = (values.ravel() for values in np.meshgrid(np.arange(20), np.arange(15)))
    noise = np.random.default_rng(0).normal(size=300)
    labels = {
        "additive": np.where(dose + heat + 4 * noise > 17, "a", "b"),
        "xor": np.where((dose > 9) ^ (heat > 7), "a", "b"),
        "interaction": np.where(np.sin(dose / 3) * heat + noise > 0, "a", "b"),
    }
    frame = pd.DataFrame({"dose": dose, "heat": heat, "label": labels[response]})
    assert detect_in_frame(shuffle_rows(frame) if is_shuffled else frame) is None


def test_numbered_subjects_with_few_rows_and_no_key_are_detected(detect_in_frame):
    frame = make_subject_frame(300, 3, noise_scale=0.45)
    generator = np.random.default_rng(0)
    frame["farm"] = generator.permutation(9000)[frame.index]
    is_flipped = generator.random(len(frame)) < 0.06
    frame["label"] = np.where((frame["label"] == "a") ^ is_flipped, "a", "b")
    finding = detect_in_frame(shuffle_rows(frame))
    assert (finding.column, finding.is_strong) == ("farm", True)


def test_blocks_are_contiguous_if_interleaved_classes_change_in_frequency(detect_in_frame):
    frame = make_random_walk_frame()
    frame["label"] = np.where(np.random.default_rng(0).random(600) < np.linspace(0.05, 0.95, 600), "a", "b")
    finding = detect_in_frame(frame)
    assert finding.kind == "order"
    assert np.diff(finding.groups).tolist().count(0) == 600 - 5
