"""Optimize the feature weights and k of kNN with particle swarms."""

from nnfuse.classifiers.knn_pso.classifier import KnnPso

__all__ = ["KnnPso"]
