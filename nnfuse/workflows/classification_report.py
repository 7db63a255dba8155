"""Scores, per-class statistics and the confusion matrix of a set of predictions, as `fit` and `evaluate` show them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from rich.cells import cell_len

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.report.document import FormattedValue, ReportTable, TableRow
from nnfuse.report.number_format import format_fraction, format_integer
from nnfuse.report.renderers.text import render_plain_text
from nnfuse.scoring import Score, ScoringInput
from nnfuse.workflows.score_report import MAX_LINE_WIDTH, ScoreReport, compute_task_scores, to_finite_or_none

_MAX_DENSE_CONFUSION_CLASSES = 100
"""With more classes, the JSON confusion matrix omits zero counts."""
_MAX_DISPLAYED_CLASSES = 12
_MAX_NAME_WIDTH = 30
_CLASS_COLUMNS = ("Rows", "Precision", "Recall")

_LOW_RECALL = 0.1
_MIN_LEARNABLE_CLASS_ROWS = 5
_MIN_USEFUL_ROC_AUC = 0.6
_MAX_NAMED_CLASSES = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassificationReport(ScoreReport):
    """Every built-in score and the per-class statistics of one set of predictions.

    Attributes
    ----------
    classes : sequence of str
        The class names, indexed by label.
    """

    classes: Sequence[str]

    task = "classification"

    @classmethod
    def from_predictions(
        cls, classes: Sequence[str], scoring_input: ScoringInput, requested_score: str | None = None
    ) -> Self:
        """Compute the built-in scores and `requested_score`. The parameters are the attributes of the same names."""
        return cls(
            classes=classes,
            scoring_input=scoring_input,
            scores=compute_task_scores(cls.task, scoring_input, requested_score),
            baseline=float(scoring_input.support.max() / len(scoring_input.y_true)),
            requested_score=requested_score,
        )

    @property
    def baseline_annotation(self) -> str:
        """Names the majority class."""
        return f"always '{self.majority_class}'"

    def annotate_score(self, score: Score) -> str:
        """Name the positive class, if `score` depends on it."""
        return f"of '{self.positive_class}'" if score.uses_positive_class else ""

    def build_detail_table(self) -> ReportTable:
        """Build the table of precision and recall by class."""
        return build_class_table(self)

    @property
    def majority_class(self) -> str:
        """The name of the most frequent true class."""
        return self.classes[int(self.scoring_input.support.argmax())]

    @property
    def positive_class(self) -> str:
        """The name of the positive class of binary scores such as recall."""
        return self.classes[self.scoring_input.positive_class]

    @cached_property
    def precisions(self) -> Float64Array:
        """The precision of each class, of shape (n_classes,). NaN for a class that is never predicted."""
        return _divide_or_nan(self.scoring_input.correct_counts, self.scoring_input.predicted_counts)

    @cached_property
    def recalls(self) -> Float64Array:
        """The recall of each class, of shape (n_classes,). NaN for a class without rows."""
        return _divide_or_nan(self.scoring_input.correct_counts, self.scoring_input.support)

    def get_confusion_row(self, label: int) -> Int64Array:
        """Count the predictions for the rows whose true class is `label`.

        The full matrix is never built, because there may be thousands of classes.

        Returns
        -------
        ndarray of shape (n_classes,)
        """
        return np.bincount(self._predictions_by_class[label], minlength=len(self.classes))

    @cached_property
    def _predictions_by_class(self) -> list[Int64Array]:
        """The predicted labels, split by true class."""
        sorted_predictions = self.scoring_input.y_pred[np.argsort(self.scoring_input.y_true, kind="stable")]
        return np.split(sorted_predictions, self.scoring_input.support.cumsum()[:-1].astype(np.int64))

    def to_json(self) -> dict[str, Any]:
        """Return the keys that `fit --json` and `evaluate --json` have in common, as docs/predict.md defines them."""
        min_count = int(len(self.classes) > _MAX_DENSE_CONFUSION_CLASSES)
        confusion, class_statistics = {}, {}
        for label, name in enumerate(self.classes):
            counts = self.get_confusion_row(label)
            predicted_labels = np.flatnonzero(counts >= min_count).tolist()
            confusion[name] = {self.classes[predicted]: int(counts[predicted]) for predicted in predicted_labels}
            class_statistics[name] = {
                "rows": int(counts.sum()),
                "precision": to_finite_or_none(self.precisions[label]),
                "recall": to_finite_or_none(self.recalls[label]),
            }
        return super().to_json() | {
            "positive": self.positive_class,
            "classes": class_statistics,
            "confusion": confusion,
        }


def _divide_or_nan(numerators: Float64Array, denominators: Float64Array) -> Float64Array:
    """Divide elementwise, with NaN where the denominator is 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.nan))


def generate_recall_warnings(
    report: ClassificationReport, is_cost_sensitive: bool, known_class_count: int | None = None
) -> Iterator[str]:
    """Warn about classes that are never predicted or, if there are none, minority classes with very low recall.

    Parameters
    ----------
    report : ClassificationReport
        The predictions.
    is_cost_sensitive : bool
        Whether the model already has costs or a tuned threshold, which changes the suggested remedy.
    known_class_count : int, optional
        The number of leading classes that the model was trained on. The others are ignored.

    Yields
    ------
    str
        At most one warning.
    """
    support, predicted_counts = report.scoring_input.support, report.scoring_input.predicted_counts
    is_never_predicted = ((support > 0) & (predicted_counts == 0))[:known_class_count]
    is_minority = (support >= _MIN_LEARNABLE_CLASS_ROWS) & (2 * support < support.max())
    has_low_recall = (is_minority & (report.recalls < _LOW_RECALL))[:known_class_count]
    labels = np.flatnonzero(is_never_predicted if is_never_predicted.any() else has_low_recall)
    if not len(labels):
        return
    labels = labels[np.argsort(-support[labels], kind="stable")]
    names = ", ".join(f"'{report.classes[label]}'" for label in labels[:_MAX_NAMED_CLASSES])
    names += f" and {len(labels) - _MAX_NAMED_CLASSES:,} more" * (len(labels) > _MAX_NAMED_CLASSES)
    if is_never_predicted.any():
        problem = f"Classes {names} are never predicted." if len(labels) > 1 else f"Class {names} is never predicted."
    else:
        problem = f"Recall is below {_LOW_RECALL:.0%} for {'classes' if len(labels) > 1 else 'class'} {names}."
    largest_label = int(labels[0])
    cost = shlex.quote(f"{report.classes[largest_label]}={max(2, round(support.max() / support[largest_label]))}")
    if support[largest_label] < _MIN_LEARNABLE_CLASS_ROWS:
        yield (
            f"{problem} Fewer than {_MIN_LEARNABLE_CLASS_ROWS} rows are too few to learn a class: add rows, "
            f"merge classes, or fit with --cost {cost}."
        )
    elif is_cost_sensitive:
        yield f"{problem} To raise recall, increase the misclassification cost, as in --cost {cost}."
    else:
        is_ranking_useful = report.scores["roc_auc"] >= _MIN_USEFUL_ROC_AUC
        caveat = "" if is_ranking_useful else " At this ROC AUC, expect many false positives."
        yield f"{problem} To raise recall, fit with --decision tuned or --cost {cost}.{caveat}"


def build_class_table(report: ClassificationReport) -> ReportTable:
    """Build the table of precision and recall by class.

    Parameters
    ----------
    report : ClassificationReport
        The predictions and the true labels.

    Returns
    -------
    ReportTable
        With the confusion matrix or, for more than 12 classes, only the classes with the lowest recall.
    """
    labels = np.flatnonzero(report.scoring_input.support + report.scoring_input.predicted_counts).tolist()
    if len(labels) > _MAX_DISPLAYED_CLASSES:
        return _build_lowest_recall_table(report)
    names = {label: _truncate_name(report.classes[label]) for label in labels}
    table = _build_confusion_table(report, names, list(names.values()))
    if max(map(cell_len, render_plain_text(table))) <= MAX_LINE_WIDTH:
        return table
    numbers = [f"#{number}" for number in range(1, len(labels) + 1)]
    numbered_names = {label: f"{number} {names[label]}" for label, number in zip(labels, numbers, strict=True)}
    return _build_confusion_table(report, numbered_names, numbers)


def _build_confusion_table(
    report: ClassificationReport, names: Mapping[int, str], headers: Sequence[str]
) -> ReportTable:
    """Build a row for each class in `names`, and a column of predicted counts for each of `headers`."""
    rows = []
    for label, name in names.items():
        counts = map(format_integer, report.get_confusion_row(label)[list(names)])
        rows.append(TableRow([name], [*_format_class_scores(report, label), FormattedValue(), *counts]))
    columns = [*_CLASS_COLUMNS, " Predicted as", *headers]
    return ReportTable("classes", "By class, with the confusion matrix", ["Class"], columns, rows)


def _build_lowest_recall_table(report: ClassificationReport) -> ReportTable:
    """Build a row for each of the classes with the lowest recall, with its most frequent misclassification."""
    support = report.scoring_input.support
    present_labels = np.flatnonzero(support)
    order = np.lexsort((-support[present_labels], report.recalls[present_labels]))
    rows = []
    for label in present_labels[order][:_MAX_DISPLAYED_CLASSES].tolist():
        counts = report.get_confusion_row(label)
        counts[label] = 0
        confused_class = FormattedValue()
        if counts.any():
            confused_name = _truncate_name(report.classes[int(counts.argmax())])
            confused_class = FormattedValue(confused_name, annotation=format_integer(counts.max()).text)
        name = _truncate_name(report.classes[label])
        rows.append(TableRow([name], [*_format_class_scores(report, label), confused_class]))
    title = f"The {len(rows)} of {len(present_labels):,} classes with the lowest recall; --json lists all"
    return ReportTable("classes", title, ["Class"], [*_CLASS_COLUMNS, "Most confused with"], rows)


def _format_class_scores(report: ClassificationReport, label: int) -> list[FormattedValue]:
    """Format the row count, precision and recall of one class."""
    row_count = format_integer(report.scoring_input.support[label])
    return [row_count, format_fraction(report.precisions[label]), format_fraction(report.recalls[label])]


def _truncate_name(name: str) -> str:
    """Truncate a long class name in the middle."""
    if len(name) <= _MAX_NAME_WIDTH:
        return name
    return f"{name[: _MAX_NAME_WIDTH // 2]}…{name[1 - _MAX_NAME_WIDTH // 2 :]}"
