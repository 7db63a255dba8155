"""Migrations of model files from earlier formats to the current one. A migrated model keeps its predictions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nnfuse.classifiers.auto.ensemble import EnsembleMember, StackedEnsemble
from nnfuse.classifiers.auto.feature_encoding import fit_feature_encoder
from nnfuse.classifiers.auto.metric_learning import (
    LinearEmbedding,
    PiecewiseLinearEmbedding,
    RdaEmbedding,
    build_tie_breaking_projection,
    compute_quantile_knots,
)
from nnfuse.engine import Model, TrainingSet
from nnfuse.engine.array_checks import check_condition, check_finite, check_non_negative
from nnfuse.metrics import FeatureStatistics
from nnfuse.search import merge_duplicates

_FORMAT_1_AUTO_MEMBERS = (
    EnsembleMember("piecewise-linear scaling, narrow kriging", 0, "kriging", k=32, max_k=64, ridge=0.02, smoothing=0.1),
    EnsembleMember("piecewise-linear scaling, kriging", 0, "kriging", k=64, max_k=64, ridge=0.2, smoothing=0.1),
    EnsembleMember("NCA, kriging", 1, "kriging", k=64, max_k=64, ridge=0.2, smoothing=0.1),
    EnsembleMember(
        "within-class whitening, local hyperplanes", 2, "hyperplanes", k=12, max_k=64, ridge=0.5, smoothing=0.1
    ),
    EnsembleMember("RDA, weighted vote", 3, "vote", k=128, max_k=128, ridge=0.0, smoothing=0.1),
    EnsembleMember("discriminant projection, weighted vote", 4, "vote", k=128, max_k=128, ridge=0.0, smoothing=0.1),
)


def _migrate_format_1_auto(model: Model, training: TrainingSet) -> Model:
    """Rebuild the ensemble. Format 1 stored only the fitted arrays; the rest follows from the rows and constants."""
    stored_arrays, statistics = model.arrays, FeatureStatistics(training.values, training.nominal)
    encoder = fit_feature_encoder(statistics, knot_count=65, max_categories=48, category_distance=1.6, max_z_score=30.0)
    points = training.values[merge_duplicates(training.values, training.labels).first_rows]
    knots = compute_quantile_knots(encoder.transform(points).coordinates, segment_count=6, max_rows=5000)
    tie_breaking_projection = build_tie_breaking_projection(encoder.width, norm=0.01)
    basis = check_finite(stored_arrays, "classwise_basis", encoder.width, None)
    maps, centers, log_volumes = (stored_arrays[f"classwise_{name}"] for name in ("maps", "centres", "volumes"))
    embeddings = (
        PiecewiseLinearEmbedding(knots, check_non_negative(stored_arrays, "warped", 6, encoder.width)),
        LinearEmbedding(stored_arrays["turned"]),
        LinearEmbedding(stored_arrays["whitened"]),
        RdaEmbedding(
            basis,
            maps,
            centers,
            log_volumes,
            temperature=basis.shape[1] ** 0.5 / 2,
            smoothing=0.05,
            tie_breaking_projection=tie_breaking_projection,
        ),
        LinearEmbedding(
            np.hstack(
                [
                    check_finite(stored_arrays, "discriminant", encoder.width, training.n_classes),
                    tie_breaking_projection,
                ]
            )
        ),
    )
    log_class_counts = np.log(np.bincount(training.labels, minlength=training.n_classes) + 0.5)
    weights = check_finite(stored_arrays, "pool_weights", len(_FORMAT_1_AUTO_MEMBERS) + 1)
    ensemble = StackedEnsemble(encoder, embeddings, _FORMAT_1_AUTO_MEMBERS, log_class_counts, weights, max_duplicates=2)
    return replace(model, arrays=ensemble.to_arrays(stored_arrays["feature_weights"]))


def _migrate_format_1_knn_pso(model: Model, training: TrainingSet) -> Model:
    """Convert format 1's single swarm, which used all features, to a one-swarm ensemble."""
    k = model.method.parameters["k"]
    weights = check_non_negative(model.arrays, "feature_weights", len(training.nominal))
    check_condition(k != "sqrt", "k is 'sqrt'; expected an integer for knn-pso")
    swarm_arrays = {
        "swarm_features": np.arange(len(weights))[None],
        "swarm_weights": weights[None],
        "swarm_ks": np.array([k]),
    }
    return replace(model, method=model.method.with_parameters({"swarms": 1}), arrays={**model.arrays, **swarm_arrays})


_FORMAT_1_MIGRATIONS: Mapping[str, Callable[[Model, TrainingSet], Model]] = {
    "auto": _migrate_format_1_auto,
    "knn-pso": _migrate_format_1_knn_pso,
}


def migrate_model(model: Model, training: TrainingSet, file_format: int) -> Model:
    """Migrate a model's arrays to the current format.

    Parameters
    ----------
    model : Model
        Not yet validated. Parameters that its format lacked have their current defaults.
    training : TrainingSet
    file_format : int
        The format that the model was stored in.

    Returns
    -------
    Model
    """
    migration = _FORMAT_1_MIGRATIONS.get(model.method.learner.name) if file_format == 1 else None
    return migration(model, training) if migration else model


def migrate_header(header: Mapping[str, Any]) -> Mapping[str, Any]:
    """Migrate a model file's header to the current format.

    Format 1 tuned only for accuracy, and its estimate held per-class counts instead of scores. In formats 1 and
    2, `centroid-pso` minimized the quantization error without refinement.

    Parameters
    ----------
    header : Mapping[str, Any]
        The parsed JSON header, of any released format.

    Returns
    -------
    Mapping[str, Any]
        With `format` unchanged, since the arrays are migrated separately.
    """
    method = header["method"]
    if method["classifier"] == "centroid-pso" and "objective" not in method["settings"]:
        settings = {**method["settings"], "objective": "quantization", "refine": False}
        header = {**header, "method": {**method, "settings": settings}}
    if header["format"] > 1:
        return header
    if estimate := header["estimate"]:
        recalls = [
            correct_count / support
            for correct_count, support in zip(estimate["right"], estimate["tested"], strict=True)
            if support
        ]
        estimate = {
            "validation": f"{estimate['folds']} folds",
            "scores": {"accuracy": estimate["accuracy"], "balanced_accuracy": sum(recalls) / len(recalls)},
            "baseline": max(estimate["tested"]) / sum(estimate["tested"]),
            "remarks": [],
            "warnings": [],
        }
    return {**header, "estimate": estimate, "score": "accuracy", "positive": None}
