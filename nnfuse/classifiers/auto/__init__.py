"""The `auto` classifier: a stacked ensemble of kNN rules in learned embeddings, and a small MLP."""

from nnfuse.classifiers.auto.classifier import Auto

__all__ = ["Auto"]
