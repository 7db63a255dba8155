"""Scale-shift errors, drift warnings and the `familiarity` column of `nnfuse predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import MinMaxScaler


def make_frame(x, seed=0):
    generator = np.random.default_rng(100 + seed)
    return pd.DataFrame({"x": x, "y": generator.random(len(x)).round(4), "label": generator.choice(["a", "b"], len(x))})


def draw_values(name, *parameters, n=200, seed=0):
    return getattr(np.random.default_rng(seed), name)(*parameters, n).round(3)


@pytest.fixture
def prepare_model(cli):
    def write_and_fit(old, new, *options):
        (old if isinstance(old, pd.DataFrame) else make_frame(old)).to_csv("train.csv", index=False)
        (new if isinstance(new, pd.DataFrame) else make_frame(new, 1)).to_csv("new.csv", index=False)
        cli("fit", "train.csv", "-o", "model", "--k", 3, "--no-cv", *options)

    return write_and_fit


MONTHS, RATES, INCOMES = draw_values("uniform", 1, 60), draw_values("uniform", 5, 15), draw_values("lognormal", 8, 1)
VOLUMES = np.exp(np.arange(300) / 80 + draw_values("normal", 0, 0.2, n=300)).round(2)
DAYS = pd.date_range("2024-01-01", periods=2000).strftime("%Y-%m-%d")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param([f"{rate}%" for rate in RATES], RATES, id="a lost percent sign"),
        pytest.param([f"{rate}%" for rate in RATES], [8.78], id="a lost percent sign in one row"),
        pytest.param([f"{rate} kg" for rate in RATES], [f"{rate} lb" for rate in RATES], id="another unit"),
        pytest.param(MONTHS, 30 * MONTHS, id="months, then days"),
        pytest.param(np.sort(MONTHS), 30 * MONTHS[:5], id="sorted months, then a few days"),
        pytest.param(30 * MONTHS, MONTHS, id="days, then months"),
        pytest.param(INCOMES, 12 * INCOMES, id="a month's income, then a year's"),
        pytest.param(RATES + 15, (RATES + 15) * 1.8 + 32, id="Celsius, then Fahrenheit"),
        pytest.param(RATES + 160, (RATES + 160) / 100, id="centimetres, then metres"),
        pytest.param(INCOMES, 100 * draw_values("lognormal", 8.2, 1, seed=1), id="dollars, then cents"),
        pytest.param((100 * INCOMES).round(), INCOMES.round(2), id="cents, then dollars"),
        pytest.param(VOLUMES[:200], 100 * VOLUMES[200:], id="a growing amount in dollars, then in cents"),
        pytest.param(RATES, np.where(np.arange(200) % 4, -999, RATES), id="a missing-value code"),
    ],
)
def test_scale_shift_stops_predict_before_any_output(cli, prepare_model, old, new):
    prepare_model(old, new)
    result = cli("predict", "model", "new.csv", status=2)
    assert "'x' is on a different scale" in result.stderr
    assert not result.stdout
    cli("predict", "model", "new.csv", "-o", "out.csv", status=2)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "new.csv", "train.csv"]
    accepted = cli("predict", "model", "new.csv", "--accept-shift")
    assert len(accepted.stdout.splitlines()) == 1 + len(new)
    assert "'x' is on a different scale" in accepted.stderr


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        pytest.param(DAYS[:200], DAYS[1800:], ["--keep", "x"], id="later dates"),
        pytest.param(np.arange(200) % 3 + 2007, [2015, 2016] * 20, [], id="later years"),
        pytest.param(np.arange(200) / 4, np.arange(600, 800) / 4, [], id="a continued counter"),
        pytest.param(RATES, RATES + 7, [], id="drift"),
        pytest.param(MONTHS, np.zeros(50), [], id="only zeros"),
        pytest.param(np.append(np.zeros(300), 30 * MONTHS), MONTHS, [], id="values between two training modes"),
        pytest.param(INCOMES, np.sort(INCOMES)[-40:], [], id="only the upper tail"),
        pytest.param([f"{rate}%" for rate in RATES], RATES / 100, [], id="percentages as fractions"),
        pytest.param([f"{rate} kg" for rate in RATES], RATES, [], id="a unit left off"),
        pytest.param(np.ones(200), np.full(50, 1000), [], id="a constant"),
        pytest.param(RATES, [900], [], id="one outlier"),
        pytest.param(np.arange(200) % 3 + 1, [7] * 50, [], id="months 1 to 3, then month 7"),
        pytest.param(np.arange(200) % 3 + 1, [10, 11, 12] * 20, [], id="months 1 to 3, then the last quarter"),
        pytest.param(np.arange(720) % 72 + 1, [1, 2, 3] * 20, [], id="only customers with a short tenure"),
        pytest.param(VOLUMES[:100], VOLUMES[-50:], [], id="a volume with a trend"),
        pytest.param(VOLUMES[:100], VOLUMES[-5:], [], id="a few rows of a volume with a trend"),
        *(pytest.param(INCOMES, factor * INCOMES, [], id=f"growth by {factor}") for factor in (3, 5, 10)),
        *(
            pytest.param(old, (factor * (old + 0.01 * RATES / 7)).round(3), [], id=f"measured {name} grown by {factor}")
            for name, old in {"rates": RATES, "incomes": INCOMES}.items()
            for factor in (2.54, 12, 17, 24, 30)
        ),
        pytest.param(RATES, 5 * RATES, [], id="growth beyond the training range"),
    ],
)
def test_ordinary_drift_does_not_stop_predict(cli, prepare_model, old, new, options):
    prepare_model(old, new, *options)
    assert "different scale" not in cli("predict", "model", "new.csv").stderr


def test_unexplained_change_of_magnitude_gets_warning(cli, prepare_model):
    prepare_model(np.arange(720) % 72 + 1, [1, 2, 3] * 20)
    assert "'x' is mostly 1 to 3 in this file, but mostly 8 to 65" in cli("predict", "model", "new.csv").stderr


def test_rows_of_minority_class_are_not_a_scale_shift(cli, prepare_model):
    small = make_frame(draw_values("uniform", 0.01, 0.6, n=30)).assign(label="rare")
    prepare_model(
        pd.concat([make_frame(draw_values("uniform", 1, 60, n=500)), small]), draw_values("uniform", 0.01, 0.6, seed=1)
    )
    assert "different scale" not in cli("predict", "model", "new.csv").stderr


def test_late_scale_shift_in_long_file_suppresses_all_output(cli, prepare_model):
    long = make_frame(np.concatenate([np.tile(MONTHS, 250), 30 * np.tile(MONTHS, 350)])).assign(note="n" * 200)
    prepare_model(MONTHS, long)
    assert not cli("predict", "model", "new.csv", status=2).stdout


@pytest.mark.parametrize("outlier", [20, -999, 1e300])
def test_outlier_gets_warning_and_zero_familiarity(cli, prepare_model, predicted, outlier):
    prepare_model(draw_values("uniform", 0.1, 0.9), pd.DataFrame({"x": [0.5, outlier, 0.4], "y": 0.5}))
    assert f"'x' is {outlier:g} in row 3, far outside" in cli("predict", "model", "new.csv").stderr
    assert (predicted("model", "new.csv")["familiarity"] > 0).tolist() == [True, False, True]


def test_increased_missing_values_get_warning_and_zero_familiarity(cli, prepare_model, predicted):
    prepare_model(RATES, np.where(np.arange(200) % 10, np.nan, RATES))
    assert "'x' is missing in 90% of the rows, against 0%" in cli("predict", "model", "new.csv").stderr
    assert predicted("model", "new.csv")["familiarity"][np.arange(200) % 10 > 0].max() == 0


def test_familiarity_warning_appears_only_under_drift(cli, prepare_model):
    prepare_model(RATES, draw_values("uniform", 5, 15, seed=1))
    assert cli("predict", "model", "new.csv").stderr == ""
    prepare_model(RATES, RATES + 7)
    assert "have a familiarity below 0.05" in cli("predict", "model", "new.csv").stderr


def test_familiarity_matches_empirical_p_value_of_knn_distance(prepare_model, predicted):
    old, new = make_frame(draw_values("normal", 0, 1)), make_frame(draw_values("normal", 0, 1.5, seed=1), 1)
    prepare_model(old, new)
    scaler = MinMaxScaler().fit(old[["x", "y"]])
    search = NearestNeighbors(n_neighbors=5).fit(scaler.transform(old[["x", "y"]]))
    training_distances, query_distances = (
        (search.kneighbors(rows)[0] ** 2).mean(axis=1) for rows in (None, scaler.transform(new[["x", "y"]]))
    )
    rows = predicted("model", "new.csv", "--neighbors")
    assert rows.columns[-1] == "familiarity"
    np.testing.assert_allclose(rows["familiarity"], (training_distances >= query_distances[:, None]).mean(axis=1))


def test_familiarity_of_new_subjects_is_calibrated(prepare_model, predicted):
    def make_visits(seed):
        people = (
            make_frame(draw_values("uniform", 0, 1, n=80, seed=seed), seed + 9).rename_axis("patient_id").reset_index()
        )
        rows = people.loc[people.index.repeat(6)]
        return rows.assign(x=rows["x"] + draw_values("normal", 0, 0.005, n=480))

    prepare_model(make_visits(1), make_visits(2))
    assert 0.35 < predicted("model", "new.csv")["familiarity"].mean() < 0.65


def test_copied_columns_keep_their_text(cli, prepare_model):
    prepare_model(RATES, pd.DataFrame({"x": ["07.50"], "y": 0.5, "memo": "=call", "Prediction": "old"}))
    stdout = cli("predict", "model", "new.csv", "--copy", "memo", "--copy", "x", "--copy", "Prediction").stdout
    header, row = stdout.splitlines()
    assert header.startswith("memo,x,input_Prediction,prediction,")
    assert row.startswith("'=call,07.50,old,")
    assert "Did you mean 'memo'?" in cli("predict", "model", "new.csv", "--copy", "mem", status=2).stderr
