"""Data loading: convert a file, bundled data set or data frame to a typed `Table`."""

from nnfuse.data.discovery import (
    DiscoveredDataset,
    Partitions,
    discover_datasets,
    is_directory_or_pattern,
    load_partitions,
)
from nnfuse.data.inference.identifiers import factorize_identifier, parse_dropped_dates
from nnfuse.data.loading import load_table
from nnfuse.data.prediction_input import (
    QueryChunk,
    encode_frame,
    fill_masked,
    infer_frame_features,
    load_labeled_table,
    load_test_table,
    stream_queries,
)
from nnfuse.data.quality_checks import collect_data_warnings
from nnfuse.data.source import CatalogEntry, DataSource, load_catalog
from nnfuse.data.table import UNSEEN, DroppedColumn, Feature, Schema, Table

__all__ = [
    "UNSEEN",
    "CatalogEntry",
    "DataSource",
    "DiscoveredDataset",
    "DroppedColumn",
    "Feature",
    "Partitions",
    "QueryChunk",
    "Schema",
    "Table",
    "collect_data_warnings",
    "discover_datasets",
    "encode_frame",
    "factorize_identifier",
    "fill_masked",
    "infer_frame_features",
    "is_directory_or_pattern",
    "load_catalog",
    "load_labeled_table",
    "load_partitions",
    "load_table",
    "load_test_table",
    "parse_dropped_dates",
    "stream_queries",
]
