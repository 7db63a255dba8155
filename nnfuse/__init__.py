"""Cross-validate, compare and apply nearest-neighbour classifiers."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"
__all__ = [
    "AutoKNNClassifier",
    "AutoKNNRegressor",
    "FusedKNNClassifier",
    "KNNClassifier",
    "KNNRegressor",
    "MethodClassifier",
    "MethodClusterer",
    "MethodRegressor",
    "PSOClusterer",
    "PSOKNNClassifier",
    "fit",
    "load_model",
    "run",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """Import the public API on first access, which keeps command-line startup fast."""
    if name not in __all__:
        raise AttributeError(f"module 'nnfuse' has no attribute '{name}'")
    if name == "run":
        return import_module("nnfuse.api").run
    if name in ("fit", "load_model", "save_model"):
        return getattr(import_module("nnfuse.estimators.model_io"), name)
    return import_module("nnfuse.estimators").PUBLIC_ESTIMATORS[name]


def __dir__() -> list[str]:
    """List the module's attributes, including those that are imported lazily."""
    return sorted({*globals(), *__all__})
