"""The cross-validated estimate of `nnfuse fit`, with its leakage note, warnings and out-of-fold predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from nnfuse.array_types import Int64Array
from nnfuse.conformal import CalibrationData
from nnfuse.data import Table, collect_data_warnings
from nnfuse.data.csv_export import to_csv
from nnfuse.data.readers.raw_table import as_text
from nnfuse.data.table import find_class_index
from nnfuse.engine import EvaluationResult, MethodSpec, TrainingSet, find_k_limit_violation, resolve_objective
from nnfuse.engine.threshold_tuning import COSTS
from nnfuse.exceptions import format_count
from nnfuse.experiment.dataset import Dataset, FoldPlan, TaskData
from nnfuse.experiment.results.aggregation import summarize_score
from nnfuse.experiment.study import FoldFailedError, cross_validate
from nnfuse.model_selection.splits import Splits
from nnfuse.persistence.estimates import ProtocolEstimate
from nnfuse.persistence.model_file import SavedEstimate
from nnfuse.report.document import ReportTable
from nnfuse.report.renderers.text import render_plain_text
from nnfuse.scoring import ScoringInput, get_score
from nnfuse.serialization import serialize_record
from nnfuse.workflows.classification_report import ClassificationReport, generate_recall_warnings
from nnfuse.workflows.confidence_interval import compute_confidence_interval
from nnfuse.workflows.estimate_table import format_estimate_table
from nnfuse.workflows.predict import (
    MAX_FIELDS_PER_CHUNK,
    PREDICTION_COLUMN,
    PROBABILITY_PREFIX,
    RESIDUAL_COLUMN,
    format_target_values,
    insert_probability_columns,
    rename_conflicting_columns,
)
from nnfuse.workflows.protocols import ValidationProtocol, list_protocols
from nnfuse.workflows.regression_report import RegressionReport, compute_baseline_rmse
from nnfuse.workflows.score_report import (
    ScoreReport,
    build_score_table,
    format_messages,
    to_finite_or_none,
)

SUFFICIENT_TEST_ROWS = 20_000
"""Accuracy on this many rows has a standard error of at most 0.35 points, so further folds are skipped."""
_SUFFICIENT_POSITIVE_ROWS = 2000
"""Recall on this many rows has a standard error of at most 1.1 points."""
_MIN_PRECISE_TEST_ROWS = 100
_FOLD_AVERAGED_SCORES = {"classification": ("accuracy", "roc_auc", "average_precision"), "regression": ("rmse", "mae")}


class NoEstimateError(Exception):
    """Cross-validation is impossible, for the reason in the message. The model can still be fitted."""


@dataclass(frozen=True)
class FitObjective:
    """What `fit` optimizes.

    Attributes
    ----------
    score : str or None
        The score to tune for and to display first; None for `default_score`.
    positive_label : int or None
        The positive class of binary scores; None for regression.
    is_cost_sensitive : bool
        Whether costs or a tuned threshold may trade accuracy for the recall of some class.
    default_score : str
        Accuracy, or RMSE for regression.
    """

    score: str | None
    positive_label: int | None
    is_cost_sensitive: bool
    default_score: str = "accuracy"

    @classmethod
    def from_options(cls, method: MethodSpec, table: Table, score: str | None, positive: str | None) -> Self:
        """Resolve the values of `--score` and `--positive` for a method and a table."""
        if table.target.task == "regression":
            return cls(score, None, False, table.target.default_score)
        positive_label = (
            find_class_index(positive, table.classes, "--positive")
            if positive
            else TrainingSet.from_table(table).positive_class
        )
        tuning_score = resolve_objective(method, score).score
        has_costs = any(method.get_parameter_values(COSTS))
        is_cost_sensitive = has_costs or (method.tunes_decision and tuning_score != "accuracy")
        return cls(score if tuning_score == "accuracy" else tuning_score, positive_label, is_cost_sensitive)

    @property
    def tuning_score(self) -> str:
        """The name of the score that tuning optimizes."""
        return self.score or self.default_score


@dataclass(frozen=True, eq=False)
class CvEstimate:
    """The out-of-fold performance of a method under one validation protocol.

    Attributes
    ----------
    report : ScoreReport
        The scores of the out-of-fold predictions.
    splits : Splits
        The folds.
    tested_fold_count : int
        The number of leading folds that were evaluated.
    default_score_std : float or None
        The standard deviation of the accuracy or the RMSE over the tested folds; None for a single fold.
    row_indices : ndarray of shape (n_tested_rows,)
        The table row of each prediction in `report`.
    dataset : Dataset
        The rows and groups that the folds were fitted on.
    """

    report: ScoreReport
    splits: Splits
    tested_fold_count: int
    default_score_std: float | None
    row_indices: Int64Array
    dataset: Dataset

    def to_calibration_data(self) -> CalibrationData:
        """Return the out-of-fold outputs for conformal prediction."""
        return CalibrationData.from_cross_validation(self.splits, self.row_indices, self.report.scoring_input)


def compute_estimate(
    method: MethodSpec, dataset: Dataset, objective: FitObjective, seed: int, *, test_all_folds: bool = False
) -> CvEstimate:
    """Cross-validate a method, with tuning and threshold selection repeated inside each fold.

    Parameters
    ----------
    method : MethodSpec
        The classifier and its parameters.
    dataset : Dataset
        The rows and their splits.
    objective : FitObjective
        The tuning score and the positive class.
    seed : int
        The seed of the run.
    test_all_folds : bool
        Whether to continue after `SUFFICIENT_TEST_ROWS` rows.

    Returns
    -------
    CvEstimate

    Raises
    ------
    NoEstimateError
        If k exceeds the size of a training set, or a fold fails.
    """
    table, splits = dataset.table, dataset.task_data.splits
    if violation := find_k_limit_violation(method, int(splits.train_sizes.min())):
        raise NoEstimateError(f"with a fold held out, k can be at most {violation.max_k}, not {violation.k}")
    fold_count = splits.n_folds if test_all_folds else _count_required_folds(splits, table, objective)
    score_names = (objective.tuning_score, *_FOLD_AVERAGED_SCORES[table.target.task])
    try:
        fold_results = cross_validate(
            method, dataset, seed=seed, scores=tuple(dict.fromkeys(score_names)), fold_count=fold_count
        )
    except FoldFailedError as error:
        raise NoEstimateError(str(error)) from None
    test_indices = [dataset.task_data.get_test_indices(fold) for fold in dataset.folds[:fold_count]]
    row_indices, evaluations = np.concatenate(test_indices), [result.evaluation for result in fold_results]
    report = _build_report(dataset, objective, row_indices, evaluations)
    summaries = {name: summarize_score(fold_results, name) for name in _select_averaged_scores(test_indices, table)}
    report = report.with_scores({name: summary.mean for name, summary in summaries.items()})
    default_score_std = to_finite_or_none(summaries[report.default_score].std)
    return CvEstimate(report, splits, fold_count, default_score_std, row_indices, dataset)


def _build_report(
    dataset: Dataset, objective: FitObjective, row_indices: Int64Array, evaluations: Sequence[EvaluationResult]
) -> ScoreReport:
    """Score the pooled predictions of the leading folds. `row_indices` is the table row of each prediction."""
    table, splits = dataset.table, dataset.task_data.splits
    y, predictions = table.target.y, np.concatenate([evaluation.predictions for evaluation in evaluations])
    if table.target.task == "regression":
        baselines = [
            compute_baseline_rmse(y[splits.get_train_indices(0, fold)], y[splits.get_test_indices(0, fold)])
            for fold in range(len(evaluations))
        ]
        scoring_input = ScoringInput.from_target(table.target.select_rows(row_indices), predictions)
        return RegressionReport.from_predictions(scoring_input, float(np.mean(baselines)), objective.score)
    scoring_input = ScoringInput(
        y[row_indices],
        predictions.astype(np.int64),
        len(table.classes),
        np.concatenate([fold.probabilities for fold in evaluations if fold.probabilities is not None]),
        positive=objective.positive_label,
    )
    return ClassificationReport.from_predictions(table.classes, scoring_input, objective.score)


def _count_required_folds(splits: Splits, table: Table, objective: FitObjective) -> int:
    """Count the leading folds that hold enough test rows, where a group counts as one row.

    Time-ordered folds are not exchangeable, so all of them are required.
    """
    if splits.is_time_series:
        return splits.n_folds
    row_folds = splits.test_fold[0]
    unit_folds = row_folds if splits.groups is None else row_folds[np.unique(splits.groups, return_index=True)[1]]
    is_sufficient = np.bincount(unit_folds, minlength=splits.n_folds).cumsum() >= SUFFICIENT_TEST_ROWS
    if objective.is_cost_sensitive:
        positive_counts = np.bincount(row_folds[table.labels == objective.positive_label], minlength=splits.n_folds)
        is_sufficient &= positive_counts.cumsum() >= _SUFFICIENT_POSITIVE_ROWS
    return int(is_sufficient.argmax()) + 1 if is_sufficient.any() else splits.n_folds


def _select_averaged_scores(test_indices: Sequence[Int64Array], table: Table) -> tuple[str, ...]:
    """Name the scores to average over folds; the others are computed from the pooled predictions.

    Each fold's probabilities come from a different model, so ranking scores are pooled only if a fold lacks a class.
    """
    lacks_class = any(len(np.unique(table.target.y[indices])) < len(table.classes) for indices in test_indices)
    return ("accuracy",) if lacks_class else _FOLD_AVERAGED_SCORES[table.target.task]


class ProtocolResult(NamedTuple):
    """The out-of-fold predictions of one protocol, and their summary with its confidence interval."""

    estimate: CvEstimate
    summary: ProtocolEstimate


def _evaluate_protocol(
    method: MethodSpec, protocol: ValidationProtocol, folds: FoldPlan, objective: FitObjective, test_all_folds: bool
) -> ProtocolResult:
    """Cross-validate `method` under `protocol`. Raises NoEstimateError as `compute_estimate` does."""
    table, splits = (
        protocol.table,
        replace(protocol.splits, groups=None) if protocol.is_fit_ungrouped else protocol.splits,
    )
    dataset = Dataset(table.name, table, None, TaskData.from_table(table, splits, objective.positive_label))
    test_all_folds |= protocol.name == "blocks"
    estimate = compute_estimate(method, dataset, objective, folds.cv.seed, test_all_folds=test_all_folds)
    estimate = replace(estimate, splits=protocol.splits)
    score, report = get_score(objective.tuning_score), estimate.report
    clusterings = [clusters[estimate.row_indices] for clusters in protocol.list_clusterings(folds)]
    value = report.scores[objective.tuning_score]
    interval = compute_confidence_interval(score, value, report.scoring_input, clusterings)
    scores = {score.name: None, **report.serialize_scores()}
    return ProtocolResult(estimate, ProtocolEstimate(protocol.name, protocol.column, protocol.scope, scores, interval))


def _is_significantly_worse(first: ProtocolResult, second: ProtocolResult, objective: FitObjective) -> bool:
    """Test whether the confidence interval of `first` lies entirely on the worse side of that of `second`."""
    if first.summary.interval is None or second.summary.interval is None:
        return False
    lower, higher = (first, second) if get_score(objective.tuning_score).higher_is_better else (second, first)
    return max(lower.summary.interval or ()) < min(higher.summary.interval or ())


@dataclass(frozen=True, eq=False)
class CvAssessment:
    """Everything that `fit` reports about the expected performance of its model.

    Attributes
    ----------
    folds : FoldPlan
        The table, the validation protocol and any detected leakage.
    data_warnings : list of str
        About the data, and about classes with low recall.
    estimate_warnings : list of str
        About the reliability or the absence of the estimate.
    results : list of ProtocolResult
        The estimate of each protocol, with the headline first.
    """

    folds: FoldPlan
    data_warnings: list[str]
    estimate_warnings: list[str]
    results: Sequence[ProtocolResult] = ()

    @property
    def estimate(self) -> CvEstimate | None:
        """The headline estimate."""
        return self.results[0].estimate if self.results else None

    def _find_estimate(self, splits: Splits | None) -> CvEstimate | None:
        """Return the estimate on `splits`, if there is one."""
        return next((result.estimate for result in self.results if result.estimate.splits is splits), None)

    @classmethod
    def from_data_checks(cls, folds: FoldPlan, *estimate_warnings: str) -> Self:
        """Create an assessment that has data warnings but no estimate."""
        return cls(folds, _collect_data_warnings(folds), list(estimate_warnings))

    @classmethod
    def from_cross_validation(
        cls, method: MethodSpec, folds: FoldPlan, objective: FitObjective, *, test_all_folds: bool
    ) -> Self:
        """Cross-validate `method` with `compute_estimate`. A failure becomes a warning, not an exception."""
        if not folds.max_fold_count:
            return cls.from_data_checks(
                folds, "No estimate: cross-validation needs at least two rows, groups or times."
            )
        primary, *others = list_protocols(folds)
        try:
            results = [_evaluate_protocol(method, primary, folds, objective, test_all_folds)]
        except NoEstimateError as error:
            return cls.from_data_checks(folds, f"No estimate: {error}.")
        estimate_warnings, data_warnings = [], _collect_data_warnings(folds)
        for protocol in others:
            try:
                result = _evaluate_protocol(method, protocol, folds, objective, False)
            except NoEstimateError as error:
                estimate_warnings.append(f"No estimate for {protocol.scope}: {error}.")
                continue
            is_worse = protocol.name == "time" and _is_significantly_worse(result, results[0], objective)
            # Without evidence of dependent rows, the smaller training sets of early folds may explain the difference.
            is_headline = is_worse and folds.applied_leakage is not None
            results.insert(0 if is_headline else len(results), result)
            if is_worse and not is_headline:
                data_warnings.append(
                    f"The model is significantly worse on later values of '{protocol.column}'. "
                    "If it will predict future rows, rely on the estimate for later times."
                )
        estimate = results[0].estimate
        estimate_warnings[:0] = _generate_estimate_warnings(estimate, objective)
        if isinstance(estimate.report, ClassificationReport):
            data_warnings += generate_recall_warnings(estimate.report, objective.is_cost_sensitive)
        return cls(folds, data_warnings, estimate_warnings, results)

    @property
    def leakage_note(self) -> str | None:
        """The detected leakage and how the folds account for it, if they do."""
        leakage = self.folds.leakage
        if leakage and self.folds.handling == "apart":
            note = f"Leakage: {leakage.description}, so {leakage.mitigation}."
            if self.folds.subject_table:
                note += " The model uses that column only as a category, for the subjects that it was trained on."
        elif leakage and self.results and self._find_estimate(self.folds.secondary_splits):
            note = f"Possible leakage: {leakage.description}. For the second estimate, {leakage.mitigation}."
        else:
            return None
        return f"{note} --group none disables this.{leakage.feature_advice}"

    def format_lines(self) -> Iterator[str]:
        """Yield the terminal output: the scores, the leakage note and data warnings, then the detail table."""
        if estimate := self.estimate:
            yield ""
            yield from render_plain_text(self.build_score_table(estimate))
            summaries = [result.summary for result in self.results]
            yield from format_estimate_table(summaries, estimate.report.task, "Estimates, with the headline first")
        yield from format_messages([self.leakage_note] if self.leakage_note else [], self.data_warnings)
        if estimate:
            yield ""
            yield from render_plain_text(estimate.report.build_detail_table())

    def build_score_table(self, estimate: CvEstimate) -> ReportTable:
        """Tabulate the scores of the headline `estimate`, with its folds and scope in the title."""
        folds = format_count(estimate.splits.n_folds, "fold")
        if estimate.tested_fold_count < estimate.splits.n_folds:
            folds = f"{estimate.tested_fold_count} of {folds}"
        title = f"Cross-validated on {folds} ({len(estimate.row_indices):,} rows held out)"
        if (summary := self.results[0].summary).protocol != "rows":
            title += f", for {summary.scope}"
        return build_score_table(
            estimate.report,
            title,
            default_score_std=estimate.default_score_std,
            default_score_annotation="" if estimate.default_score_std is None else "SD over folds",
        )

    def to_json(self) -> dict[str, Any]:
        """Return the output of `fit --json` except `method`, as docs/predict.md defines it."""
        leakage, estimate = self.folds.leakage, self.estimate
        content: dict[str, Any] = {
            "task": self.folds.table.target.task,
            "scores": {},
            "confusion": None,
            "validation": None,
        }
        if estimate:
            content = estimate.report.to_json() | {
                "validation": estimate.splits.description,
                "folds": estimate.splits.n_folds,
                "folds_tested": estimate.tested_fold_count,
                f"{estimate.report.default_score}_std": estimate.default_score_std,
            }
        secondary = self._find_estimate(self.folds.secondary_splits) if self.results else None
        content["estimates"] = [serialize_record(result.summary) for result in self.results]
        content["related"] = leakage and {
            "kind": leakage.kind,
            "is_strong": leakage.is_strong,
            "column": leakage.column,
            "remark": self.leakage_note,
            "scores": secondary and secondary.report.serialize_scores(),
        }
        return content | {"warnings": [*self.data_warnings, *self.estimate_warnings]}

    def to_calibration_data(self) -> CalibrationData | None:
        """Return the out-of-fold outputs that a model file stores for `--coverage`; None without an estimate."""
        if not self.results or not (estimate := self._find_estimate(self.folds.splits)):
            return None
        calibration = estimate.to_calibration_data()
        # The ungrouped fit is calibrated on the first estimate that tests it: the headline, or else random rows.
        estimates = (result.estimate for result in self.results)
        ungrouped = next((other for other in estimates if other.dataset.task_data.splits.groups is None), None)
        if ungrouped and self.folds.serves_known_subjects:
            return replace(calibration, known_subjects=ungrouped.to_calibration_data())
        return calibration

    def to_saved_estimate(self) -> SavedEstimate | None:
        """Return the summary that a model file stores; None without an estimate."""
        if not (estimate := self.estimate):
            return None
        return SavedEstimate(
            estimate.splits.description,
            estimate.report.serialize_scores(),
            estimate.report.baseline,
            [self.leakage_note] if self.leakage_note else [],
            [*self.data_warnings, *self.estimate_warnings],
            [result.summary for result in self.results],
        )


def _collect_data_warnings(folds: FoldPlan) -> list[str]:
    """Run the data quality checks, with any subjects as the units of the test for target leakage."""
    has_subjects = folds.cv.group_column or (folds.applied_leakage and folds.applied_leakage.kind == "subjects")
    return collect_data_warnings(folds.table, folds.training_groups if has_subjects else None)


def _generate_estimate_warnings(estimate: CvEstimate, objective: FitObjective) -> Iterator[str]:
    """Warn about a score at the baseline, unless the objective may trade accuracy away, and about few rows."""
    report, scoring_input = estimate.report, estimate.report.scoring_input
    if report.task == "regression":
        is_at_baseline = report.scores["rmse"] >= report.baseline
    else:
        is_at_baseline = scoring_input.correct_counts.sum() <= scoring_input.support.max()
    if is_at_baseline and not objective.is_cost_sensitive:
        yield report.display.baseline_warning
    if len(estimate.row_indices) < _MIN_PRECISE_TEST_ROWS:
        yield f"With only {len(estimate.row_indices)} test rows, the estimate is imprecise."


def generate_out_of_fold_csv(table: Table, estimate: CvEstimate) -> Iterator[bytes]:
    """Format the out-of-fold predictions, with the most probable label errors first.

    Parameters
    ----------
    table : Table
        The training data.
    estimate : CvEstimate
        An estimate for which every fold was tested.

    Yields
    ------
    bytes
        Chunks of UTF-8 CSV. Rows are in ascending order of the probability of their true class, or in descending
        order of absolute residual. Rows that no fold tests come last, without a prediction.
    """
    scoring_input, classes = estimate.report.scoring_input, table.classes
    probabilities = scoring_input.probabilities
    if probabilities is None:
        residuals = scoring_input.y_true - scoring_input.y_pred
        order, trailing_names = np.lexsort((estimate.row_indices, -np.abs(residuals))), [RESIDUAL_COLUMN]
        outputs, probabilities = [scoring_input.y_pred, residuals], np.empty((len(order), 0))
    else:
        true_class_probabilities = scoring_input.select_true_class(probabilities)
        order = np.lexsort((estimate.row_indices, -probabilities.max(axis=1), true_class_probabilities))
        outputs, trailing_names = [scoring_input.y_pred], [PROBABILITY_PREFIX + name for name in classes]
    output_names = ["row", "fold", "actual", PREDICTION_COLUMN, *trailing_names]
    header = [*rename_conflicting_columns(output_names, list(table.identifiers)), *output_names]
    yield to_csv(pd.DataFrame(columns=header)).encode()
    fold_numbers = estimate.splits.test_fold[0] + 1
    input_columns = [
        *map(as_text, table.identifiers.values()),
        table.row_numbers,
        np.where(fold_numbers, fold_numbers.astype(str), ""),
        format_target_values(table.target.y, classes),
    ]
    for chunk in np.array_split(order, 1 + len(order) * len(header) // MAX_FIELDS_PER_CHUNK):
        columns = [column[estimate.row_indices[chunk]] for column in input_columns]
        columns += [format_target_values(output[chunk], classes) for output in outputs]
        csv_text = to_csv(pd.DataFrame(dict(enumerate(columns))), header=False)
        yield insert_probability_columns(csv_text, len(columns), probabilities[chunk])
    if len(untested_rows := np.flatnonzero(fold_numbers == 0)):
        frame = pd.DataFrame(dict(enumerate(column[untested_rows] for column in input_columns)))
        yield to_csv(frame.reindex(columns=range(len(header)), fill_value=""), header=False).encode()
