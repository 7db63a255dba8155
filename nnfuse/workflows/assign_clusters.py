"""Saving the result of `nnfuse cluster` as a model, and assigning new rows with it in `nnfuse predict`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nnfuse.clusterers.base import CLUSTER_COUNT
from nnfuse.data import DataSource, stream_queries
from nnfuse.data.csv_export import to_csv
from nnfuse.exceptions import InputError
from nnfuse.persistence.cluster_model import SavedClusterer
from nnfuse.workflows.cluster import CLUSTER_COLUMNS, ClusterResult
from nnfuse.workflows.json_lines import format_json_lines
from nnfuse.workflows.predict import rename_conflicting_columns


def build_saved_clusterer(result: ClusterResult) -> SavedClusterer:
    """Return the model of `result`, with its cluster numbers. Raises InputError if it needs code or a step."""
    method = result.model.method
    if method.import_paths or method.parameters.get("prepare") or "cluster_centroids" not in result.model.arrays:
        raise InputError("A model file holds only a built-in clusterer, without imported components or prepare.")
    centroids = result.model.arrays["cluster_centroids"]
    ranks = np.full(len(centroids), len(centroids))  # centroids without rows are numbered last
    ranks[result.model.arrays["clusters"]] = result.clusters
    cluster_numbers = np.argsort(np.argsort(ranks, kind="stable"))
    method = method.with_parameters({CLUSTER_COUNT.name: len(centroids)})
    values = np.asarray(result.table.values, np.float64)
    return SavedClusterer(method, result.table.schema, values, centroids, cluster_numbers)


def generate_cluster_assignments(
    model: SavedClusterer, source: DataSource, copied_columns: Sequence[str], *, as_json_lines: bool
) -> Iterator[bytes]:
    """Yield the identifiers, `copied_columns`, cluster and centroid distance of each row, as CSV or JSON Lines."""
    for chunk_index, queries in enumerate(stream_queries(source, model.schema, copied_columns)):
        names = [*rename_conflicting_columns(CLUSTER_COLUMNS, list(queries.identifiers.columns)), *CLUSTER_COLUMNS]
        columns = [*queries.identifiers.to_numpy().T, *model.assign_rows(queries.values)]
        if as_json_lines:
            columns[-1] = np.where(np.isfinite(columns[-1]), columns[-1], np.array(None))
            yield format_json_lines(names, [column.tolist() for column in columns])
        else:
            yield to_csv(pd.DataFrame(dict(zip(names, columns, strict=True))), header=chunk_index == 0).encode()
