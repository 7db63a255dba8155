"""The `auto` regressor: the classifier's embeddings, kriging and MLP, stacked under the squared error."""

from nnfuse.regressors.auto.regressor import AutoRegressor

__all__ = ["AutoRegressor"]
