"""Adapt a scikit-learn-style regressor, identified by its import path, to the Regressor interface."""

import numpy as np

from nnfuse import plugins
from nnfuse.classifiers.sklearn_adapter import ImportedEstimator, get_diagnostics
from nnfuse.engine.base import BatchPrediction, Model, PredictFunction, Regressor
from nnfuse.engine.cache import FitContext, QueryBatch


class ImportedRegressor(ImportedEstimator, Regressor):
    """An imported estimator that is fitted on the unscaled target values."""

    def build_predict_function(self, model: Model, context: FitContext) -> PredictFunction:
        """Fit the estimator with seeded global generators, and return a function that queries it."""
        estimator, encode = self.fit_estimator(model, context, context.training.target.y.copy())

        def predict_batch(batch: QueryBatch) -> BatchPrediction:
            with plugins.seed_global_generators(int(model.arrays["seed"]) + 2):
                predictions = np.asarray(estimator.predict(encode(batch.values).copy()), np.float64).ravel()
            if len(predictions) != len(batch.values) or not np.isfinite(predictions).all():
                raise ValueError("predict must return one finite number for each row")
            return BatchPrediction(None, predictions=predictions, diagnostics=get_diagnostics(estimator))

        return predict_batch
