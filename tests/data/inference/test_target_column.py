"""One-hot siblings of the target are excluded from the features."""

import numpy as np
import pandas as pd
import pytest

RNG = np.random.default_rng(0)
CLASSES = RNG.integers(0, 3, 90)
NOISE = pd.DataFrame({"size": RNG.normal(size=90), "flag": RNG.integers(0, 2, 90)})


def make_csv(names, dtype=int, header=True, **extra_columns):
    """Return CSV text with noise features and one class indicator per non-empty entry of `names`."""
    indicators = {name: (code == CLASSES).astype(dtype) for code, name in enumerate(names) if name}
    return NOISE.assign(**indicators, **extra_columns).to_csv(index=False, header=header)


def get_feature_names(table):
    """Return the feature names of `table` in order."""
    return [feature.name for feature in table.features]


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize(
    "names", [("class_a", "class_b", "class_c"), ("oak", "elm", "ash"), ("y1", "y2", "y3"), (None, "type_b", "type_c")]
)
def test_siblings_are_excluded(read, names, dtype):
    for target in (None, names[1]):
        assert get_feature_names(read(make_csv(names, dtype), target=target)) == ["size", "flag"]


def test_siblings_are_excluded_without_header(read):
    assert len(read(make_csv("abc", header=False)).features) == 2


def test_indicators_of_a_label_column_are_excluded_unless_kept(read):
    text = make_csv(("kind_a", "kind_b", "kind_c"), kind=np.array(list("abc"))[CLASSES])
    assert get_feature_names(read(text)) == ["size", "flag"]
    assert get_feature_names(read(text, keep="kind_a")) == ["size", "flag", "kind_a"]


def test_one_hot_feature_that_determines_the_class_is_kept(read):
    assert read(make_csv(("color_r", "color_g", "color_b"), label=(CLASSES == 0).astype(int))).dropped == ()


def test_disjoint_flags_are_kept(read):
    assert read(make_csv((None, "is_male", "is_pregnant"))).dropped == ()
