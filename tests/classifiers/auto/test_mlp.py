"""The MLP's components, against plain NumPy and finite differences."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from nnfuse.classifiers.auto.mlp.inputs import ClassFrequencyEncoder, TargetMeanEncoder
from nnfuse.classifiers.auto.mlp.member import BinRatioCalibrator, CalibrationBins, assign_bins
from nnfuse.classifiers.auto.mlp.network import (
    MlpInputs,
    MlpWeights,
    allocate_activations,
    compute_logits,
    run_backward_pass,
    run_forward_pass,
)
from nnfuse.classifiers.auto.mlp.training import _assemble_first_layer, _backpropagate_increments
from nnfuse.voting import WeightedNeighbors
from nnfuse.voting.vote import compute_class_fractions

ROW_COUNT, CLASS_COUNT = 72, 3


def make_mlp_and_inputs():
    generator = np.random.default_rng(0)
    layers = [
        generator.normal(0, 0.3, shape).astype(np.float32) for shape in [(8 + 5 + 3, 64 + 32), (64, 32), (32, 32)]
    ]
    positions = np.column_stack([generator.uniform(0, 4, ROW_COUNT), generator.integers(0, 3, ROW_COUNT)])
    arrays = (
        array.astype(np.float32) for array in (*np.split(generator.normal(size=(ROW_COUNT, 8)), [5], axis=1), positions)
    )
    return MlpWeights(*layers, 0.2), MlpInputs(*map(np.ascontiguousarray, arrays), np.array([8, 13]))


def compute_reference_logits(first, second, last, inputs):
    def apply_activation(preactivations):
        t = np.clip(0.5 + 0.2 * preactivations, 0, 1)
        return np.column_stack([np.ones(len(preactivations)), (preactivations * t * t * (3 - 2 * t))[:, 1:]])

    interpolation_weights = [
        np.maximum(1 - abs(inputs.lookup_positions[:, [j]] - np.arange(size)), 0) for j, size in enumerate([5, 3])
    ]
    preactivations = np.hstack([inputs.numeric_features, inputs.target_encoded, *interpolation_weights]) @ first
    return (apply_activation(apply_activation(preactivations[:, :64]) @ second) @ last + preactivations[:, 64:])[
        :, :CLASS_COUNT
    ]


def test_logits_match_numpy_reference():
    mlp, inputs = make_mlp_and_inputs()
    assert compute_logits(mlp, inputs, np.arange(ROW_COUNT), CLASS_COUNT) == pytest.approx(
        compute_reference_logits(*mlp[:3], inputs), abs=1e-4
    )


@pytest.mark.parametrize("is_log_loss", [True, False])
def test_gradient_matches_finite_differences(is_log_loss):
    (mlp, inputs), rows, generator = make_mlp_and_inputs(), np.arange(ROW_COUNT), np.random.default_rng(1)
    activations, gradient = allocate_activations(mlp, inputs, ROW_COUNT), MlpWeights(*map(np.zeros_like, mlp[:3]), 0.2)
    run_forward_pass(mlp, inputs, rows, np.ones(64, np.float32), np.zeros((2, ROW_COUNT), np.int64), activations)
    targets = np.eye(CLASS_COUNT, dtype=np.float32)[rows % CLASS_COUNT]
    run_backward_pass(mlp, inputs, rows, targets, is_log_loss, activations, gradient)

    def compute_loss(layer, shift):
        layers = [weights + shift * 1.0 if index == layer else weights for index, weights in enumerate(mlp[:3])]
        outputs = compute_reference_logits(*layers, inputs)
        return -(log_softmax(outputs, axis=1) * targets).sum() if is_log_loss else ((outputs - targets) ** 2).sum() / 2

    for layer in [0, 1, 2] * 3:
        shift = generator.normal(0, 1e-6, mlp[layer].shape)
        assert (gradient[layer] * shift).sum() == pytest.approx(
            (compute_loss(layer, shift) - compute_loss(layer, -shift)) / 2, rel=1e-3
        )


def test_increments_accumulate_to_centered_table_and_gradient_is_the_transpose():
    weights, gradient = np.random.default_rng(0).normal(size=(2, 9, 32)).astype(np.float32)
    accumulation_matrix, increment_ranges, table = np.eye(9), np.array([[2, 7]]), np.empty_like(weights)
    accumulation_matrix[2:7, 2:7] = np.tri(5) - np.tri(5).mean(axis=0)
    _assemble_first_layer(weights, np.full(9, 2, np.float32), increment_ranges, table)
    assert table == pytest.approx(2 * accumulation_matrix @ weights, abs=1e-5)
    expected = accumulation_matrix.T @ gradient
    _backpropagate_increments(gradient, increment_ranges)
    assert gradient == pytest.approx(expected, abs=1e-5)


def test_target_encoding_uses_only_selected_rows():
    column, labels = np.array([7, 7, 7, np.nan, np.nan, 9, 9, 9]), np.array([0, 0, 1, 1, 1, 0, 1, 1])
    table = ClassFrequencyEncoder(0, column, np.empty(0), labels, 2).fit_encoding(np.arange(5))
    bin_frequencies = (np.array([2, 3]) + 5 * np.array([3.5, 5.5]) / 9) / 10
    log_ratios = np.log((np.array([[2, 1], [0, 2], [0, 0], [0, 0]]) + bin_frequencies) / bin_frequencies)
    assert table.transform(np.array([[7], [np.nan], [9], [8]])) == pytest.approx(
        log_ratios - log_ratios.mean(axis=1, keepdims=True)
    )


def test_mean_encoding_uses_only_selected_rows():
    column, targets = np.array([7, 7, np.nan, 9]), np.array([[1], [3], [-2], [100]], np.float32)
    table = TargetMeanEncoder(0, column, np.empty(0), targets).fit_encoding(np.arange(3))
    bin_mean = 2 / (3 + 5)
    expected = np.array([(4 + bin_mean) / 3, (-2 + bin_mean) / 2, bin_mean]) - bin_mean
    assert table.transform(np.array([[7], [np.nan], [9]]))[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize("rows", [1, 5, 129, 7000])
def test_bins_have_equal_sizes_and_contain_adjacent_rows(rows):
    positions = np.random.default_rng(0).random((rows, 1))
    bins = assign_bins(positions)
    sizes = np.unique(bins, return_counts=True)[1]
    assert sizes.max() <= min(48, sizes.min() + 1)
    assert (np.diff(bins[positions[:, 0].argsort()]) >= 0).all()


def test_bin_vote_equals_vote_of_expanded_rows():
    generator = np.random.default_rng(0)
    probabilities, labels = softmax(generator.normal(size=(60, 3)), axis=1), generator.integers(0, 3, 60)
    bins, is_reference = np.arange(60) % 6, np.arange(60) >= 10
    calibrator, queries = (
        BinRatioCalibrator(CalibrationBins.from_probabilities(bins, probabilities, is_reference), labels),
        np.sqrt(probabilities[:2]),
    )
    weights = generator.random(5)
    nearest_bins = WeightedNeighbors(
        np.array([2, 0]), np.array([5, 2]), np.array([4, 1, 0, 1, 5]), weights, weights, weights
    )
    calibrated = calibrator.predict_proba(queries, nearest_bins)
    assert compute_class_fractions(
        calibrator.to_point_weights(queries, nearest_bins, np.arange(60)), labels, 3
    ) == pytest.approx(calibrated)
    row_weights = np.bincount([0, 1, 5], weights[2:])[bins] * is_reference
    expected = probabilities[0] * np.bincount(labels, row_weights) / (row_weights @ probabilities)
    assert calibrated[0] == pytest.approx(expected / expected.sum())
