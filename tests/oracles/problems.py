"""Generate small problems with the edge cases of nearest-neighbor classification: ties, duplicates, missing values."""

from typing import NamedTuple

import numpy as np

UNSEEN = -1.0


class Problem(NamedTuple):
    """Training rows with their labels, and unlabeled queries."""

    values: np.ndarray
    nominal: np.ndarray
    labels: np.ndarray
    n_classes: int
    queries: np.ndarray


# Column codes: r real, g small integer grid, d tenths, n nominal, c constant number, k constant category.
KINDS = {
    "real": {"columns": "rrrr"},
    "grid": {"columns": "ggd"},
    "line": {"columns": "d"},
    "nominal": {"columns": "nnnnk"},
    "mixed": {"columns": "nrcgnd"},
    "gaps": {"columns": "gnrknc", "missing": 0.25},
    "duplicates": {"columns": "gnd", "missing": 0.1, "distinct": 6},
    "nothing varies": {"columns": "ck", "rows": 9},
    "one row": {"columns": "rn", "rows": 1},
    "one class": {"columns": "gn", "classes": 1},
    "absent classes": {"columns": "nrg", "classes": 3, "absent": 4},
    "many classes": {"columns": "ngd", "classes": 9},
    "wide": {"columns": "rg" * 6, "rows": 8},
}


def make_problem(kind, seed=0, **overrides):
    """Generate a problem of one of `KINDS`. `overrides` replace its arguments to `_generate_problem`."""
    return _generate_problem(np.random.default_rng([seed, *kind.encode()]), **KINDS[kind] | overrides)


def _generate_problem(generator, columns, rows=24, queries=8, classes=3, absent=0, missing=0.0, distinct=None):
    """Draw a problem. Its first four queries are a training row, an outlier, a partly and a fully missing row."""
    size = rows + queries
    samplers = {
        "r": lambda: generator.normal(generator.normal(), 10 ** generator.uniform(-1, 1), size),
        "g": lambda: generator.integers(-1, 3, size),
        "d": lambda: generator.integers(0, 7, size) / 10,
        "n": lambda: generator.integers(0, 3, size),
        "c": lambda: np.full(size, 2.5),
        "k": lambda: np.ones(size),
    }
    values = np.column_stack([samplers[column]() for column in columns]).astype(float)
    nominal = np.array([column in "nk" for column in columns])
    values[generator.random(values.shape) < missing] = np.nan
    if distinct:
        values[:rows] = values[generator.integers(0, distinct, rows)]
    training, query_values = values[:rows], values[rows:]
    query_values[0] = training[0]
    query_values[1] = np.where(nominal, UNSEEN, query_values[1] * 3 + 1)
    query_values[2, generator.random(len(columns)) < 0.5] = np.nan
    query_values[3] = np.nan
    labels = generator.permutation(classes + absent)[generator.integers(0, classes, rows)]
    return Problem(training.copy(), nominal, labels, classes + absent, query_values.copy())
