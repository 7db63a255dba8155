"""The built-in clusterers. To add one, subclass `Clusterer` and list an instance in `CLUSTERERS`."""

from collections.abc import Mapping

from nnfuse.clusterers.base import Clusterer
from nnfuse.clusterers.centroid import KMeans, KnnClusterer, KnnPsoClusterer, PsoClusterer

CLUSTERERS: Mapping[str, Clusterer] = {
    clusterer.name: clusterer for clusterer in (KMeans(), KnnClusterer(), PsoClusterer(), KnnPsoClusterer())
}
