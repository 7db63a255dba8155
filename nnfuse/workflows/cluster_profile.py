"""The scores and cluster profiles that `nnfuse cluster` prints."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nnfuse.array_types import Float64Array, Int64Array
from nnfuse.clustering.partition import MAX_EXACT_SILHOUETTE_ROWS
from nnfuse.data.table import Feature
from nnfuse.exceptions import format_count
from nnfuse.metrics import METRIC, format_metric_label
from nnfuse.plugins import strip_package_prefix
from nnfuse.report.document import FormattedValue, ReportTable, TableRow
from nnfuse.report.number_format import format_decimal, format_fraction, format_integer, format_statistic
from nnfuse.report.renderers.terminal import Terminal
from nnfuse.scoring import ScoringInput, compute_scores, get_score
from nnfuse.workflows.cluster import ClusterResult

_MAX_DISPLAYED_FEATURES, _MAX_DISPLAYED_CLUSTERS = 15, 20
_WEAK_SILHOUETTE = 0.25


def summarize_clusters(result: ClusterResult) -> dict[str, Any]:
    """Compute the scores and the profile of each cluster.

    Parameters
    ----------
    result : ClusterResult

    Returns
    -------
    dict[str, Any]
        The output of `cluster --json`, as docs/clustering.md defines it.
    """
    table, model, clusters = result.table, result.model, result.clusters
    target, sizes = table.target, np.bincount(clusters)
    inputs = ScoringInput(target.y, clusters, target.n_classes, partition=result.partition)
    candidates = (
        zip(result.method.parameters["k"], model.arrays["silhouettes"], strict=True) if result.method.tuned else ()
    )
    features = [
        _profile_feature(feature, column, clusters)
        for feature, column in zip(table.features, table.as_float64[:].T, strict=True)
    ]
    label_feature = Feature(table.target_name, "nominal", target.classes)
    label_codes = np.where(target.y >= 0, target.y, np.nan)
    return {
        "name": table.name,
        "rows": table.row_count,
        "clusterer": strip_package_prefix(model.method.learner.name),
        "metric": format_metric_label(model.method.get_parameter(METRIC)),
        "scale": model.method.parameters["scale"],
        "k": len(sizes),
        "sizes": sizes.tolist(),
        "scores": {
            name: _to_json_number(value) for name, value in compute_scores(target.default_scores, inputs).items()
        },
        "candidates": [{"k": k, "silhouette": _to_json_number(value)} for k, value in candidates],
        "features": sorted(features, key=lambda feature: -feature["explained_variance"]),
        "target": _profile_feature(label_feature, label_codes, clusters) if target.n_classes else None,
    }


def _to_json_number(value: float) -> float | None:
    """Convert `value` to a float, or to None if it is not finite."""
    return float(value) if math.isfinite(value) else None


def _profile_feature(feature: Feature, column: Float64Array, clusters: Int64Array) -> dict[str, Any]:
    """Summarize one feature in each cluster and in all rows, ignoring missing values."""
    is_present, cluster_count = ~np.isnan(column), int(clusters.max()) + 1
    values, clusters = column[is_present], clusters[is_present]
    sizes = np.bincount(clusters, minlength=cluster_count)
    profile: dict[str, Any] = {"name": feature.name, "kind": feature.kind, "missing": len(column) - len(values)}
    if len(values) == 0:
        return profile | {"explained_variance": 0.0, "overall": {}, "clusters": [{}] * cluster_count}
    if feature.kind == "nominal":
        counts = pd.DataFrame({"cluster": clusters, "code": values.astype(np.int64)}).value_counts().reset_index()
        modes = {row[0]: row[1:] for row in counts.drop_duplicates("cluster").to_numpy().tolist()}
        totals = np.bincount(values.astype(np.int64))
        total_error = len(values) - (totals**2).sum() / len(values)
        residual_error = len(values) - (counts["count"] ** 2 / sizes[counts["cluster"]]).sum()
        overall = {"mode": feature.categories[totals.argmax()], "fraction": float(totals.max() / len(values))}
        entries = [
            {"mode": feature.categories[modes[index][0]], "fraction": float(modes[index][1] / size)} if size else {}
            for index, size in enumerate(sizes)
        ]
    else:
        magnitude = np.abs(values).max() or 1.0  # dividing by it keeps the squares finite
        values = values / magnitude
        means = np.bincount(clusters, values, cluster_count) / np.maximum(sizes, 1)
        total_error, residual_error = ((values - values.mean()) ** 2).sum(), ((values - means[clusters]) ** 2).sum()
        overall = _describe_mean(feature, values.mean() * magnitude)
        entries = [
            _describe_mean(feature, mean * magnitude) if size else {} for mean, size in zip(means, sizes, strict=True)
        ]
    explained_variance = max(0.0, float(1 - residual_error / total_error)) if np.ptp(values) else 0.0
    return profile | {"explained_variance": explained_variance, "overall": overall, "clusters": entries}


def _describe_mean(feature: Feature, mean: float) -> dict[str, Any]:
    """Return a mean with its text in the feature's own notation: a level, a date, a time or a number."""
    if feature.categories:
        text = feature.categories[round(mean)]
    elif feature.is_date:
        text = str(np.datetime64(round(mean), "D"))
    elif feature.time_format:
        minutes, seconds = divmod(round(abs(mean)), 60)
        text = f"{'-' * (mean < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    else:
        text = format_statistic(mean).text + feature.unit
    return {"mean": float(mean), "text": text}


def print_cluster_summary(summary: dict[str, Any]) -> None:
    """Print the result of `summarize_clusters`: the scores, the silhouette of each candidate k, and the profiles."""
    terminal = Terminal(verbose=False, min_label_width=8)
    terminal.print_lines([*_format_overview(summary), ""])
    if candidates := summary["candidates"]:
        row = TableRow(["silhouette"], [format_decimal(candidate["silhouette"]) for candidate in candidates])
        columns = [str(candidate["k"]) for candidate in candidates]
        terminal.print_table(ReportTable("candidates", "Number of clusters", ["k"], columns, [row]))
    terminal.print_table(_build_profile_table(summary))


def _format_overview(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the method, the scores, and any warnings."""
    yield (
        f"{summary['name']}: {format_count(summary['rows'], 'row')} and "
        f"{format_count(len(summary['features']), 'feature')} in {format_count(summary['k'], 'cluster')} "
        f"({summary['clusterer']}, {summary['metric']}, scale: {summary['scale']})"
    )
    formatters = {"sse": format_statistic, "quantization": format_statistic, "accuracy": format_fraction}
    scores = {name: value for name, value in summary["scores"].items() if value is not None}
    yield "Scores: " + ", ".join(
        f"{get_score(name).title} {formatters.get(name, format_decimal)(value).text}" for name, value in scores.items()
    )
    if summary["rows"] > MAX_EXACT_SILHOUETTE_ROWS:
        yield "The silhouette is estimated from a sample of the rows."
    if scores.get("silhouette", 1) < _WEAK_SILHOUETTE:
        yield f"The silhouette is below {_WEAK_SILHOUETTE}: the clusters overlap, and may not be natural groups."


def _format_entry(entry: dict[str, Any]) -> FormattedValue:
    """Format a mean, or a mode with its frequency. An entry is empty if all its values are missing."""
    if "mode" in entry:
        return FormattedValue(f"{entry['mode'][:16]}{'…' * (len(entry['mode']) > 16)} {entry['fraction']:.0%}")
    return FormattedValue(entry.get("text", ""))


def _build_profile_table(summary: dict[str, Any]) -> ReportTable:
    """Build the table with a column per cluster and a row per feature."""
    sizes, features = summary["sizes"][:_MAX_DISPLAYED_CLUSTERS], summary["features"][:_MAX_DISPLAYED_FEATURES]
    rows = [TableRow(["rows"], [*map(format_integer, (*sizes, summary["rows"])), FormattedValue()])]
    for profile in (*features, *filter(None, [summary["target"]])):
        values = [*map(_format_entry, (*profile["clusters"][: len(sizes)], profile["overall"]))]
        values.append(format_fraction(profile["explained_variance"]))
        is_target = profile is summary["target"]
        rows.append(TableRow([profile["name"] + " (target)" * is_target], values, is_target or len(rows) == 1))
    notes = [
        "An entry is the mean, or the most frequent category with its fraction.",
        "explained: the fraction of the feature's variance that is between clusters.",
    ]
    if len(features) < len(summary["features"]) or len(sizes) < summary["k"]:
        notes.append(f"Shown: {len(features)} features and {len(sizes)} clusters. --json lists all.")
    return ReportTable(
        "profiles", "Clusters", ["cluster"], [*map(str, range(len(sizes))), "all", "explained"], rows, notes
    )
