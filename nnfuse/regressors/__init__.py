"""The built-in regressors. To add one, subclass `Regressor` and list an instance in `REGRESSORS`."""

from collections.abc import Mapping

from nnfuse.engine.base import Regressor
from nnfuse.regressors.auto import AutoRegressor
from nnfuse.regressors.knn import FusedRadiusRegressor, FusedRegressor, KnnRegressor
from nnfuse.regressors.knn_pso import KnnPsoRegressor

REGRESSORS: Mapping[str, Regressor] = {
    regressor.name: regressor
    for regressor in (
        KnnRegressor(),
        FusedRegressor(),
        FusedRadiusRegressor(),
        KnnPsoRegressor(),
        AutoRegressor(),
    )
}
