"""Exact k-nearest-neighbour search in compiled code, independent of class labels and metric names."""

from nnfuse.search.brute_force import InvalidDistanceError, compute_listed_distances, compute_pairwise_distances
from nnfuse.search.distance import DistanceSpec
from nnfuse.search.index import (
    EMPTY_INDICES,
    Index,
    Selection,
    TooManyNeighborsError,
    run_in_batches,
    run_in_spatial_batches,
)
from nnfuse.search.neighbors import TIE_TOLERANCE, Neighbors
from nnfuse.search.point_storage import LazyCoordinates, UniqueRows, merge_duplicates
from nnfuse.search.ties import Searcher, SubsetIndex, aggregate_ties

__all__ = [
    "EMPTY_INDICES",
    "TIE_TOLERANCE",
    "DistanceSpec",
    "Index",
    "InvalidDistanceError",
    "LazyCoordinates",
    "Neighbors",
    "Searcher",
    "Selection",
    "SubsetIndex",
    "TooManyNeighborsError",
    "UniqueRows",
    "aggregate_ties",
    "compute_listed_distances",
    "compute_pairwise_distances",
    "merge_duplicates",
    "run_in_batches",
    "run_in_spatial_batches",
]
