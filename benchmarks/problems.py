"""Generate classification problems that are each difficult for plain kNN in one way.

`python -m benchmarks.problems DIRECTORY` writes them as CSV files. Each `generate_*` function takes a random
generator and returns a DataFrame of features and an array of class labels.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator

Problem = tuple[pd.DataFrame, np.ndarray]


def _build_frame(numeric_values: np.ndarray | None = None, codes: np.ndarray | None = None) -> pd.DataFrame:
    """Build a DataFrame of numeric columns x0, x1, ... and nominal columns c0, c1, ..."""
    columns = {} if numeric_values is None else {f"x{j}": column.round(5) for j, column in enumerate(numeric_values.T)}
    return pd.DataFrame(
        columns
        | (
            {}
            if codes is None
            else {f"c{j}": np.array(list("abcdefghijkl"))[column] for j, column in enumerate(codes.T)}
        )
    )


def _add_label_noise(labels: np.ndarray, flip_fraction: float, rng: Generator) -> np.ndarray:
    """Replace each label with a different class, with probability `flip_fraction`."""
    class_count = labels.max() + 1
    return np.where(
        rng.random(len(labels)) < flip_fraction,
        (labels + rng.integers(1, class_count, len(labels))) % class_count,
        labels,
    )


def _sample_clusters(
    rng: Generator, row_count: int, feature_count: int, class_count: int, clusters_per_class: int, separation: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sample values and labels from unit-variance clusters whose centres have standard deviation `separation`."""
    cluster = rng.integers(0, class_count * clusters_per_class, row_count)
    return separation * rng.normal(size=(class_count * clusters_per_class, feature_count))[cluster] + rng.normal(
        size=(row_count, feature_count)
    ), cluster % class_count


def generate_irrelevant_clusters(rng: Generator) -> Problem:
    """Generate three clustered classes with 4 informative and 26 noise features."""
    numeric_values, labels = _sample_clusters(rng, 500, 4, 3, 3, 1.8)
    return _build_frame(np.hstack([numeric_values, rng.normal(size=(500, 26))])), labels


def generate_irrelevant_xor(rng: Generator) -> Problem:
    """Generate XOR of two features, with 10 noise features and 3% label noise."""
    numeric_values = rng.uniform(-1, 1, (400, 12))
    return _build_frame(numeric_values), _add_label_noise(
        (numeric_values[:, 0] * numeric_values[:, 1] > 0).astype(int), 0.03, rng
    )


def generate_irrelevant_curve(rng: Generator) -> Problem:
    """Generate the thresholded Friedman #1 function, with 10 noise features."""
    numeric_values = rng.random((500, 15))
    score = (
        10 * np.sin(np.pi * numeric_values[:, 0] * numeric_values[:, 1])
        + 20 * (numeric_values[:, 2] - 0.5) ** 2
        + 10 * numeric_values[:, 3]
        + 5 * numeric_values[:, 4]
    )
    return _build_frame(numeric_values), (score + rng.normal(size=500) > 14.4).astype(int)


def generate_noisy_linear(rng: Generator) -> Problem:
    """Generate a logistic model of numeric and nominal features."""
    numeric_values, codes = rng.normal(size=(300, 7)), rng.integers(0, 3, (300, 6))
    score = numeric_values @ (rng.normal(size=7) * 0.5) + rng.normal(size=(6, 3))[np.arange(6), codes].sum(axis=1) * 0.5
    return _build_frame(numeric_values, codes), (score - score.mean() + rng.logistic(size=300) > 0).astype(int)


def generate_noisy_segments(rng: Generator) -> Problem:
    """Generate eight 9-bit prototypes with 12% bit flips and 8 noise bits."""
    labels = rng.integers(0, 8, 500)
    bits = np.hstack([rng.integers(0, 2, (8, 9))[labels] ^ (rng.random((500, 9)) < 0.12), rng.integers(0, 2, (500, 8))])
    return _build_frame(codes=bits), labels


def generate_noisy_clusters(rng: Generator) -> Problem:
    """Generate two clustered classes with 20% label noise."""
    numeric_values, labels = _sample_clusters(rng, 400, 6, 2, 3, 1.3)
    return _build_frame(numeric_values), _add_label_noise(labels, 0.2, rng)


def generate_rules_match(rng: Generator) -> Problem:
    """Generate a rule on the equality of two nominal features."""
    codes = rng.integers(0, [3, 3, 2, 3, 4, 2, 3], (400, 7))
    return _build_frame(codes=codes), ((codes[:, 0] == codes[:, 1]) | (codes[:, 4] == 0)).astype(int)


def generate_rules_grades(rng: Generator) -> Problem:
    """Generate an ordinal class from a hierarchical rule on nominal features."""
    codes = rng.integers(0, [4, 4, 4, 3, 3, 3], (700, 6))
    grade = (
        np.minimum((codes[:, 0] + codes[:, 1] + 1) // 2, codes[:, 5] + (codes[:, 2] + codes[:, 4] > 2))
        * (codes[:, 3] > 0)
        * (codes[:, 5] > 0)
    )
    return _build_frame(codes=codes), grade


def generate_rules_count(rng: Generator) -> Problem:
    """Generate a counting rule on three groups of three nominal features."""
    codes = rng.integers(0, 3, (500, 9))
    is_group_active = (codes.reshape(-1, 3, 3) == 0).sum(axis=2) >= 2
    return _build_frame(codes=codes), (is_group_active.sum(axis=1) == 1).astype(int)


def generate_rules_thresholds(rng: Generator) -> Problem:
    """Generate a decision tree on mixed features, with 5% label noise."""
    numeric_values, codes = rng.normal(size=(500, 6)), rng.integers(0, 4, (500, 4))
    labels = np.where(
        codes[:, 0] < 2,
        np.where(numeric_values[:, 0] > 0.3, 0, 1 + (numeric_values[:, 1] > 0)),
        np.where((numeric_values[:, 2] > -0.5) & (codes[:, 1] > 0), 2, 0),
    )
    return _build_frame(numeric_values, codes), _add_label_noise(labels, 0.05, rng)


def generate_rules_products(rng: Generator) -> Problem:
    """Generate the sign of the difference of two products."""
    numeric_values = rng.integers(1, 7, (500, 4))
    return _build_frame(numeric_values), np.sign(
        numeric_values[:, 0] * numeric_values[:, 1] - numeric_values[:, 2] * numeric_values[:, 3]
    ) + 1


def generate_rules_votes(rng: Generator) -> Problem:
    """Generate a noisy vote among three features, with an overriding third class."""
    codes = rng.integers(0, 4, (160, 5))
    vote_margin = (codes[:, :3] == 0).sum(axis=1) - (codes[:, :3] == 1).sum(axis=1) + rng.uniform(-0.5, 0.5, 160)
    return _build_frame(codes.astype(float)), np.where((codes[:, :2] == 3).any(axis=1), 2, vote_margin > 0)


def generate_spreads_nested(rng: Generator) -> Problem:
    """Generate two nearly concentric Gaussians with different variances."""
    labels = rng.integers(0, 2, 500)
    return _build_frame(rng.normal(size=(500, 14)) * (1 + 0.7 * labels[:, None]) + 0.15 * labels[:, None]), labels


def generate_spreads_rotated(rng: Generator) -> Problem:
    """Generate three zero-mean Gaussians with different covariance matrices."""
    labels = rng.integers(0, 3, 450)
    mixing_matrices = np.eye(8) + 0.4 * rng.normal(size=(3, 8, 8))
    return _build_frame(np.einsum("ij,ijk->ik", rng.normal(size=(450, 8)), mixing_matrices[labels])), labels


def generate_spreads_mixed(rng: Generator) -> Problem:
    """Generate three Gaussians with different means and per-feature variances."""
    labels = rng.integers(0, 3, 400)
    scales, centers = np.exp(0.5 * rng.normal(size=(3, 10))), 0.3 * rng.normal(size=(3, 10))
    return _build_frame(rng.normal(size=(400, 10)) * scales[labels] + centers[labels]), labels


def generate_skewed_counts(rng: Generator) -> Problem:
    """Generate sparse Poisson counts with log-normal noise."""
    labels = rng.integers(0, 2, 600)
    rates = np.exp(rng.normal(-1.5, 1, 35) + 0.45 * rng.normal(size=(2, 35)))[labels]
    return _build_frame(rng.poisson(rates) * np.exp(rng.normal(size=(600, 35)))), labels


def generate_skewed_correlated(rng: Generator) -> Problem:
    """Generate log-normal clusters with one shared nuisance factor."""
    numeric_values, labels = _sample_clusters(rng, 350, 8, 3, 2, 0.9)
    return _build_frame(np.exp(0.5 * (numeric_values + 2 * rng.normal(size=(350, 1))))), labels


def generate_imbalanced_classes(rng: Generator) -> Problem:
    """Generate six heavy-tailed classes with priors from 45% to 2%."""
    labels = rng.choice(6, 600, p=[0.45, 0.3, 0.13, 0.06, 0.04, 0.02])
    return _build_frame(
        rng.standard_t(4, (600, 8)) + 0.7 * rng.normal(size=(6, 8))[labels] * np.linspace(0, 1.6, 8)
    ), labels


def generate_imbalanced_missing(rng: Generator) -> Problem:
    """Generate a 20% minority class with 15% missing values."""
    labels = (rng.random(400) < 0.2).astype(int)
    numeric_values = rng.normal(size=(400, 12)) + labels[:, None] * rng.normal(size=12) * 0.5
    return _build_frame(np.where(rng.random(numeric_values.shape) < 0.15, np.nan, numeric_values)), labels


def generate_wide_sparse(rng: Generator) -> Problem:
    """Generate 100 rows of 300 features, of which 10 are informative."""
    labels = rng.integers(0, 2, 100)
    return _build_frame(rng.normal(size=(100, 300)) + np.outer(labels, np.arange(300) < 10) * 0.9), labels


def generate_wide_factors(rng: Generator) -> Problem:
    """Generate 120 rows of 200 noisy projections of 8 latent factors."""
    factors, labels = _sample_clusters(rng, 120, 8, 4, 1, 0.8)
    return _build_frame(factors @ rng.normal(size=(8, 200)) + 3 * rng.normal(size=(120, 200))), labels


def _add_nuisance_factors(rng: Generator, numeric_values: np.ndarray, factor_count: int, strength: float) -> np.ndarray:
    """Add Gaussian noise of rank `factor_count`, scaled by `strength`."""
    return numeric_values + strength * rng.normal(size=(len(numeric_values), factor_count)) @ rng.normal(
        size=(factor_count, numeric_values.shape[1])
    )


def generate_correlated_faint(rng: Generator) -> Problem:
    """Generate clusters masked by three strong nuisance factors."""
    numeric_values, labels = _sample_clusters(rng, 500, 12, 3, 2, 0.7)
    return _build_frame(_add_nuisance_factors(rng, numeric_values, 3, 5)), labels


def generate_correlated_shapes(rng: Generator) -> Problem:
    """Generate class-specific covariances masked by two nuisance factors."""
    frame, labels = generate_spreads_rotated(rng)
    return _build_frame(
        _add_nuisance_factors(rng, frame.to_numpy() + 0.4 * rng.normal(size=(3, 8))[labels], 2, 4)
    ), labels


def generate_correlated_noisy(rng: Generator) -> Problem:
    """Generate overlapping clusters with five nuisance factors and 10% label noise."""
    numeric_values, labels = _sample_clusters(rng, 300, 20, 2, 2, 0.4)
    return _build_frame(_add_nuisance_factors(rng, numeric_values, 5, 2)), _add_label_noise(labels, 0.1, rng)


PROBLEMS: list[Callable[[Generator], Problem]] = [
    *(
        generate_irrelevant_clusters,
        generate_irrelevant_xor,
        generate_irrelevant_curve,
        generate_noisy_linear,
        generate_noisy_segments,
        generate_noisy_clusters,
    ),
    *(
        generate_rules_match,
        generate_rules_grades,
        generate_rules_count,
        generate_rules_thresholds,
        generate_rules_products,
        generate_rules_votes,
    ),
    *(
        generate_spreads_nested,
        generate_spreads_rotated,
        generate_spreads_mixed,
        generate_skewed_counts,
        generate_imbalanced_classes,
        generate_skewed_correlated,
    ),
    *(
        generate_imbalanced_missing,
        generate_wide_sparse,
        generate_wide_factors,
        generate_correlated_faint,
        generate_correlated_shapes,
        generate_correlated_noisy,
    ),
]


def write_problems(directory: Path) -> None:
    """Write one CSV file per problem to `directory`, seeding each with its index in `PROBLEMS`."""
    directory.mkdir(parents=True, exist_ok=True)
    for seed, generate_problem in enumerate(PROBLEMS):
        frame, labels = generate_problem(np.random.default_rng(seed))
        path = directory / f"{generate_problem.__name__.removeprefix('generate_').replace('_', '-')}.csv"
        frame.assign(label=[f"class {label}" for label in labels]).to_csv(path, index=False)


if __name__ == "__main__":
    write_problems(Path(sys.argv[1]))
