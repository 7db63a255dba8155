# What type checkers and editors see of the names that __init__.py imports on first use.
from nnfuse.api import run as run
from nnfuse.estimators import AutoKNNClassifier as AutoKNNClassifier
from nnfuse.estimators import FusedKNNClassifier as FusedKNNClassifier
from nnfuse.estimators import KNNClassifier as KNNClassifier
from nnfuse.estimators import PSOKNNClassifier as PSOKNNClassifier
from nnfuse.estimators.regressors import AutoKNNRegressor as AutoKNNRegressor

__version__: str
