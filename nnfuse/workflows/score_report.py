"""The task-independent part of the scores that `fit`, `evaluate` and `describe MODEL` display."""

import math
import shutil
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from nnfuse.data.targets import TaskType
from nnfuse.report.document import FormattedValue, ReportTable, TableRow
from nnfuse.report.number_format import UNDEFINED, format_decimal, format_fraction, format_statistic
from nnfuse.scoring import SCORES, Score, ScoringInput, compute_scores, get_score

MAX_LINE_WIDTH = 100


class TaskDisplay(NamedTuple):
    """What the score table of one task shows.

    Attributes
    ----------
    scores : tuple of str
        The scores that are always displayed. The first is the default score, which the baseline is measured in.
    baseline_title : str
        The label of the baseline's row.
    baseline_warning : str
        The warning for a model that is no better than the baseline.
    """

    scores: tuple[str, ...]
    baseline_title: str
    baseline_warning: str


TASK_DISPLAYS: Mapping[TaskType, TaskDisplay] = {
    "classification": TaskDisplay(
        ("accuracy", "balanced_accuracy", "roc_auc"),
        "Majority baseline",
        "The accuracy does not exceed the majority-class baseline.",
    ),
    "regression": TaskDisplay(
        ("rmse", "mae", "r2"), "Mean baseline", "The RMSE is not below the baseline of predicting the mean."
    ),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreReport(ABC):
    """The scores of one set of predictions.

    Attributes
    ----------
    scoring_input : ScoringInput
        The true targets and the model's outputs.
    scores : dict of str to float
        The values, keyed by the names that `get_score` accepts. NaN if undefined.
    baseline : float
        The default score of a constant prediction.
    requested_score : str or None
        The score that the user named, which is displayed first.
    """

    scoring_input: ScoringInput
    scores: dict[str, float]
    baseline: float
    requested_score: str | None = None

    task: ClassVar[TaskType]

    @property
    def display(self) -> TaskDisplay:
        """The scores and texts of this task."""
        return TASK_DISPLAYS[self.task]

    @property
    def default_score(self) -> str:
        """The name of the score that `baseline` is measured in."""
        return self.display.scores[0]

    @property
    @abstractmethod
    def baseline_annotation(self) -> str:
        """Describes the baseline's constant prediction."""

    @abstractmethod
    def build_detail_table(self) -> ReportTable:
        """Build the table that breaks the errors down by class or by predicted value."""

    def annotate_score(self, score: Score) -> str:
        """Return the text to display after the value of `score`."""
        return ""

    def with_scores(self, scores: dict[str, float]) -> Self:
        """Return a copy in which `scores` replace the values of the same names."""
        return replace(self, scores=self.scores | scores)

    def serialize_scores(self) -> dict[str, float | None]:
        """Return the scores by column name, with None for an undefined value."""
        return {get_score(name).name: to_finite_or_none(value) for name, value in self.scores.items()}

    def to_json(self) -> dict[str, Any]:
        """Return the keys that `fit --json` and `evaluate --json` have in common, as docs/predict.md defines them."""
        return {
            "task": self.task,
            "scores": self.serialize_scores(),
            "baseline": to_finite_or_none(self.baseline),
            "rows": len(self.scoring_input.y_true),
        }


def compute_task_scores(task: TaskType, scoring_input: ScoringInput, requested_score: str | None) -> dict[str, float]:
    """Compute every built-in score of `task`, and `requested_score` if it is given."""
    names = [name for name, score in SCORES.items() if task in score.tasks]
    return compute_scores(dict.fromkeys([*names, requested_score or names[0]]), scoring_input)


def to_finite_or_none(number: float) -> float | None:
    """Convert NaN and infinity, which JSON cannot represent, to None."""
    return float(number) if math.isfinite(number) else None


def format_score(score: Score, value: float | None, std: float | None = None) -> FormattedValue:
    """Format a score and its standard deviation: as a percentage, to four significant digits, or to three decimals."""
    if score.is_fraction:
        return format_fraction(value, std)
    if value is None or not math.isfinite(value):
        return UNDEFINED
    format_number = format_statistic if score.has_unit else format_decimal
    return FormattedValue(format_number(value).text, "" if std is None else format_number(std).text)


def build_score_row(score: Score, value: float | None, annotation: str = "", std: float | None = None) -> TableRow:
    """Build the table row of one score, with `annotation` in parentheses after its value."""
    title = score.title if score.import_path else score.title[0].upper() + score.title[1:]
    return TableRow([title], [replace(format_score(score, value, std), annotation=annotation)])


def build_baseline_row(task: TaskType, baseline: float, annotation: str = "") -> TableRow:
    """Build the table row of a task's baseline, with `annotation` in parentheses after its value."""
    display = TASK_DISPLAYS[task]
    formatted_value = format_score(get_score(display.scores[0]), baseline)
    return TableRow([display.baseline_title], [replace(formatted_value, annotation=annotation)])


def build_score_table(
    report: ScoreReport,
    title: str,
    *,
    default_score_std: float | None = None,
    default_score_annotation: str = "",
    extra_rows: Sequence[TableRow] = (),
) -> ReportTable:
    """Build the table of the main scores, with the requested score first.

    Parameters
    ----------
    report : ScoreReport
        The scores.
    title : str
        The title of the table.
    default_score_std : float, optional
        The standard deviation of the accuracy or the RMSE over folds.
    default_score_annotation : str
        Displayed after that score.
    extra_rows : sequence of TableRow
        Appended to the table.

    Returns
    -------
    ReportTable
    """
    rows = []
    for name in dict.fromkeys([report.requested_score or report.default_score, *report.display.scores]):
        score = get_score(name)
        if name == report.default_score:
            rows.append(build_score_row(score, report.scores[name], default_score_annotation, default_score_std))
        else:
            rows.append(build_score_row(score, report.scores[name], report.annotate_score(score)))
        if name == report.default_score:
            rows.append(build_baseline_row(report.task, report.baseline, report.baseline_annotation))
    return ReportTable("scores", title, [""], [""], [*rows, *extra_rows])


def format_messages(notes: Sequence[str], warnings: Sequence[str]) -> Iterator[str]:
    """Yield an empty line, then the notes and the warnings: wrapped on a terminal, otherwise one line each."""
    messages = [*notes, *(f"Warning: {warning}" for warning in warnings)]
    if messages:
        yield ""
    width = min(shutil.get_terminal_size().columns, MAX_LINE_WIDTH) if sys.stdout.isatty() else sys.maxsize
    for message in messages:
        yield from textwrap.wrap(message, width, subsequent_indent="  ", break_on_hyphens=False)
