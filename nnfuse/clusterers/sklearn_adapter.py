"""Adapt a scikit-learn-style clusterer, identified by its import path, to the Clusterer interface."""

from typing import Any

import numpy as np

from nnfuse import plugins
from nnfuse.classifiers.sklearn_adapter import ImportedEstimator, get_diagnostics
from nnfuse.clusterers.base import CLUSTER_COUNT, Clusterer
from nnfuse.engine.base import MethodSpec, Model
from nnfuse.engine.cache import FitContext
from nnfuse.parameters import ParameterSpec
from nnfuse.preprocessing.estimator_parameters import flatten_pipeline

_CLUSTER_COUNT_KEYWORDS = ("n_clusters", "n_components")


class ImportedClusterer(Clusterer, ImportedEstimator):
    """An imported estimator that has `labels_` after `fit(X)`, or else `predict(X)`."""

    required_methods = ("fit(X)",)

    @property
    def _count_keyword(self) -> str | None:
        """The constructor keyword that receives `k`; None if the estimator chooses the cluster count itself."""
        return next((name for name in _CLUSTER_COUNT_KEYWORDS if name in (self.constructor_keywords or ())), None)

    @property
    def parameter_specs(self) -> tuple[ParameterSpec, ...]:  # type: ignore[override]
        """The parameters that nnfuse handles, which include `k` if the constructor takes a cluster count."""
        return (*[CLUSTER_COUNT] * bool(self._count_keyword), *super(Clusterer, self).parameter_specs)

    def parse_parameters(self, raw_values: Any) -> dict[str, Any]:
        """Parse the parameters. The constructor's own cluster count keyword sets `k`, and overrides it."""
        values = dict(raw_values)
        if self._count_keyword and values.get(self._count_keyword) is not None:
            values["k"] = values[self._count_keyword]
        return super().parse_parameters(values)

    def find_clusters(self, method: MethodSpec, context: FitContext, seed: int) -> Model:
        """Fit the estimator, and validate its labels."""
        if self._count_keyword and self._count_keyword not in method.parameters:
            estimator_method = method.with_parameters({self._count_keyword: method.parameters["k"]})
        else:
            estimator_method = method
        estimator, encode = self.fit_estimator(
            ImportedEstimator.fit(self, estimator_method, context, seed), context, None
        )
        labels = getattr((flatten_pipeline(estimator) or [estimator])[-1], "labels_", None)
        if labels is None:
            with plugins.seed_global_generators(seed % 2**31 + 2):
                labels = estimator.predict(encode(context.training.values))
        labels = np.asarray(labels)
        if labels.shape != (len(context.training),) or labels.dtype.kind not in "iu":
            raise ValueError("labels_ or predict must give one integer for each row")
        return Model(method, {"clusters": labels.astype(np.int64)}, diagnostics=get_diagnostics(estimator))
