"""Generators of independent rows, with orderings and columns that leakage detection could mistake for dependence."""

import numpy as np
import pandas as pd


def make_gaussian_frame(generator, feature_count=None):
    """Generate Gaussian classes with separate means and weakly or strongly correlated features."""
    n_rows, n_classes = int(generator.choice([40, 100, 300, 1500])), int(generator.choice([2, 2, 3, 6]))
    width = feature_count or int(generator.choice([1, 2, 3, 5, 12, 30]))
    labels = generator.choice(n_classes, n_rows, p=generator.dirichlet([6] * n_classes))
    common_factor = generator.normal(size=(n_rows, 1)) * generator.choice([0, 1, 8])
    means = generator.normal(size=(n_classes, width)) * generator.choice([0, 1, 4])
    frame = (
        pd.DataFrame(means[labels] + common_factor + generator.normal(size=(n_rows, width))).add_prefix("x").round(5)
    )
    return frame.assign(label=[f"c{label}" for label in labels])


def make_discrete_frame(generator):
    """Generate rounded features, so that rows repeat by chance."""
    frame = make_gaussian_frame(generator, int(generator.choice([2, 3, 4, 6, 9, 16])))
    feature_names = frame.columns[:-1]
    frame[feature_names] = (
        frame[feature_names] / frame[feature_names].std() * generator.choice([0.5, 1, 3, 10])
    ).round() + 0
    return frame


def make_compact_class_frame(generator):
    """Generate discrete data in which one low-variance class has far more duplicates than the others."""
    frame = make_gaussian_frame(generator, int(generator.choice([2, 4, 8, 16])))
    feature_names = frame.columns[:-1]
    frame.loc[frame["label"] == "c0", feature_names] *= generator.choice([0.05, 0.15, 0.4])
    frame[feature_names] = (frame[feature_names] * generator.choice([1, 3])).round() + 0
    return frame


def make_one_hot_frame(generator):
    """Generate binned, one-hot encoded features."""
    frame = make_gaussian_frame(generator, int(generator.choice([2, 3, 5])))
    binned = frame.iloc[:, :-1].apply(lambda column: pd.cut(column, int(generator.integers(3, 9)), labels=False))
    return pd.get_dummies(binned.astype(str), dtype=int).assign(label=frame["label"])


def make_category_sorted_frame(generator):
    """Generate rows sorted by a nominal feature whose levels are not in alphabetical order."""
    frame = make_gaussian_frame(generator)
    categories = pd.qcut(frame["x0"], int(generator.choice([3, 8])), labels=False).to_numpy()
    frame.insert(0, "kind", generator.permutation(list("abcdefgh"))[categories])
    return frame.iloc[np.argsort(categories, kind="stable")]


def make_random_date_frame(generator):
    """Generate rows with an uninformative date column, sorted by date or by class."""
    frame = make_gaussian_frame(generator)
    days = generator.integers(0, generator.choice([10, 100, 3000]), len(frame))
    frame.insert(0, "date", pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    return frame.sort_values(["date", "label"][int(generator.integers(2))])


def make_random_identifier_frame(generator):
    """Generate rows with uninformative identifiers, sorted by class."""
    frame = make_gaussian_frame(generator).sort_values("label", kind="stable")
    frame.insert(0, "id", [f"{label}_{generator.integers(30)}_{row}" for row, label in enumerate(frame["label"])])
    frame.insert(0, "store_id", generator.integers(0, 30, len(frame)))
    return frame


def make_integer_frame(generator):
    """Generate integer measurements with derived columns, and an unrelated category with many levels."""
    frame = make_gaussian_frame(generator, int(generator.choice([2, 5, 30])))
    feature_names = frame.columns[:-1]
    frame[feature_names] = (frame[feature_names] * generator.choice([3, 10, 30])).round() + 0
    towns = [f"t{town}" for town in generator.integers(generator.choice([12, 40]), size=len(frame))]
    return frame.assign(squared=frame["x0"] ** 2, band=frame["x0"] // 10, town=towns)


GENERATORS = {
    "shuffled": make_gaussian_frame,
    "sorted by class": lambda generator: make_gaussian_frame(generator).sort_values("label", kind="stable"),
    "sorted by a feature": lambda generator: make_gaussian_frame(generator).sort_values(
        "x0", ascending=generator.random() < 0.5
    ),
    "sorted by class and a feature": lambda generator: make_gaussian_frame(generator).sort_values(["label", "x0"]),
    "sorted by a category": make_category_sorted_frame,
    "chance duplicates": make_discrete_frame,
    "chance duplicates, sorted by two features": lambda generator: make_discrete_frame(generator).sort_values(
        ["x1", "x0"]
    ),
    "chance duplicates in one class": make_compact_class_frame,
    "chance duplicates, one-hot": make_one_hot_frame,
    "integers with derived columns": make_integer_frame,
    "uninformative dates": make_random_date_frame,
    "uninformative identifiers": make_random_identifier_frame,
}
