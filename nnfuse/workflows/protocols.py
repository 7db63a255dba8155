"""The validation protocols that `fit` reports for a table: new rows, new subjects or blocks, and later times."""

from dataclasses import dataclass, replace

import numpy as np

from nnfuse.array_types import Int64Array
from nnfuse.data import Table
from nnfuse.data.quality_checks import sample_row_indices
from nnfuse.engine import Predictor, TrainingSet
from nnfuse.engine.subject_routing import compute_max_known_distance
from nnfuse.experiment.dataset import FoldPlan
from nnfuse.methods import make_method
from nnfuse.model_selection.leakage import LeakageFinding, find_calendar_column
from nnfuse.model_selection.splits import DEFAULT_TIME_FOLDS, NONE, CvConfig, Splits, make_splits
from nnfuse.persistence.estimates import ProtocolName

_MIN_CLUSTERED_PERIODS = 3
"""Two periods leave one degree of freedom, which gives an interval of nearly the whole range."""
_MAX_QUERIES_PER_FOLD = 500
_PROTOCOLS_BY_KIND: dict[str, tuple[ProtocolName, str, str]] = {
    "copies": ("groups", "non-duplicate rows", ""),
    "subjects": ("groups", "new subjects", "new rows of known subjects"),
    "order": ("blocks", "a new block of rows", "new rows among the known ones"),
    "time": ("time", "later times", "new rows from the same period"),
}
"""For each kind of leakage: the protocol, the data that it applies to, and the data that ungrouped folds apply to."""


@dataclass(frozen=True, eq=False)
class ValidationProtocol:
    """One way to split a table, and the question that its estimate answers.

    Attributes
    ----------
    name : {"rows", "groups", "blocks", "time"}
        What a fold holds out.
    column : str or None
        The column that defines the groups or times.
    scope : str
        The data that the estimate applies to, such as "new subjects".
    table : Table
        The rows, with the features that the saved model uses for such data.
    splits : Splits
        The folds, with the groups that the saved model uses for such data.
    is_fit_ungrouped : bool
        Whether each fold's fit ignores the groups of `splits`, because the saved model would for most such data.
    """

    name: ProtocolName
    column: str | None
    scope: str
    table: Table
    splits: Splits
    is_fit_ungrouped: bool = False

    def list_clusterings(self, folds: FoldPlan) -> list[Int64Array]:
        """List the clusters, each of shape (n_rows,), that a confidence interval must treat as units."""
        has_periods = self.name == "time" and self.splits.n_folds >= _MIN_CLUSTERED_PERIODS
        clusterings = [self.splits.test_fold[0].astype(np.int64)] if has_periods else []
        if self.name in ("groups", "blocks") and self.splits.groups is not None:
            return [self.splits.groups]
        groups = folds.training_groups
        return clusterings if groups is None else [*clusterings, groups]


def list_protocols(folds: FoldPlan) -> list[ValidationProtocol]:
    """List the protocols that the structure of a table calls for.

    Parameters
    ----------
    folds : FoldPlan
        The table, its configured protocol and any detected leakage.

    Returns
    -------
    list of ValidationProtocol
        The protocol of `folds.splits` comes first.
    """
    cv, table, leakage = folds.cv, folds.table, folds.leakage
    known_table = folds.subject_table or table
    if cv.time:
        return [ValidationProtocol("time", cv.time, "later times", table, folds.splits)]
    if cv.group_column:
        protocols = [ValidationProtocol("groups", cv.group_column, f"a new '{cv.group_column}'", table, folds.splits)]
    elif leakage and folds.applied_leakage:
        protocols = [_create_detected_protocol(leakage, table, folds.splits)]
        if leakage.kind == "order" and _is_test_majority_close(table, folds.splits):
            protocols[0] = replace(protocols[0], is_fit_ungrouped=True)
        if scope := _PROTOCOLS_BY_KIND[leakage.kind][2]:
            splits = make_splits(replace(cv, group=NONE), known_table)
            splits = replace(splits, groups=None if folds.serves_known_subjects else folds.training_groups)
            protocols.append(ValidationProtocol("rows", None, scope, known_table, splits))
    else:
        protocols = [ValidationProtocol("rows", None, "new rows", table, folds.splits)]
        if leakage and folds.secondary_splits:
            protocols.append(_create_detected_protocol(leakage, table, folds.secondary_splits))
    has_time_protocol = any(protocol.name == "time" for protocol in protocols)
    if cv.group != NONE and not has_time_protocol and (time_protocol := _create_time_protocol(folds)):
        protocols.append(time_protocol)
    return protocols


def _create_detected_protocol(leakage: LeakageFinding, table: Table, splits: Splits) -> ValidationProtocol:
    """Create the protocol whose `splits` prevent `leakage`."""
    name, scope, _ = _PROTOCOLS_BY_KIND[leakage.kind]
    column = leakage.subject_source.column if leakage.subject_source else leakage.column
    return ValidationProtocol(name, column, scope, table, splits)


def _is_test_majority_close(table: Table, splits: Splits) -> bool:
    """Test whether routing by distance would take most held-out rows for further rows of the training blocks."""
    method, training, is_close = make_method("knn", {"k": 1}, task=table.target.task), TrainingSet.from_table(table), []
    for repeat, fold in splits.folds:
        if len(train_indices := splits.get_train_indices(repeat, fold)) < 2:
            return False
        predictor = Predictor.fit(method, training.select_rows(train_indices), seed=0)
        test_indices = splits.get_test_indices(repeat, fold)
        queries = table.as_float64[test_indices[sample_row_indices(len(test_indices), _MAX_QUERIES_PER_FOLD)]]
        is_close.append(predictor.kneighbors(queries, 1)[1][:, 0] <= compute_max_known_distance(predictor))
    return bool(np.concatenate(is_close).mean() > 0.5)


def _create_time_protocol(folds: FoldPlan) -> ValidationProtocol | None:
    """Create time series folds on a date or year column, for the fit that would predict most of the later rows."""
    table, groups = folds.table, folds.training_groups
    if (column := find_calendar_column(table)) is None:
        return None
    ranks = np.unique(column.times, return_inverse=True)[1]
    cv = CvConfig(folds=min(folds.cv.folds, DEFAULT_TIME_FOLDS, int(ranks.max())), time=column.name)
    splits = make_splits(cv, replace(table, reserved_columns={column.name: ranks}))
    if folds.serves_known_subjects and groups is not None:
        periods = splits.test_fold[0]
        first_periods = np.full(groups.max() + 1, periods.max())
        np.minimum.at(first_periods, groups, periods)
        if np.mean((first_periods[groups] < periods)[periods >= 0]) > 0.5:
            table, groups = folds.subject_table or table, None
    return ValidationProtocol("time", column.name, "later times", table, replace(splits, groups=groups))
