"""Scalar and binary quantization of rows, with a bound on each row's quantization error.

INT8 and INT16: a centred, weighted row x is approximated by x̂ = scale × codes. Each row has a separate scale, so an
outlier does not reduce the precision of other rows. The scale is the least-squares fit, so x − x̂ is orthogonal to x̂.
The residual is an upper bound on |x − x̂|.

BINARY: a bit is set if the value differs from the column's reference value. The residual counts the values that equal
neither the reference nor the alternative value, because two such values can differ although their bits agree.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnfuse.array_types import Float32Array, Float64Array
from nnfuse.jit import inline_kernel, kernel
from nnfuse.jit.simd import BINARY, INT8, INT16, add_reassociable, prefetch_cache_line
from nnfuse.search.point_storage import LazyCoordinates, ScalingSpec, compute_coordinates, get_stored_row
from nnfuse.utils.parallel import map_chunks

PackedWords = NDArray[np.int32]

MAX_COLUMNS = 2**17
"""Maximum column count for which an int8 dot product, at most 127² per column, fits in 31 bits."""
_INT16_NORM = 32_000
"""Norm of an int16 row. Rounding adds at most √n_columns / 2, so dot products fit in 31 bits by Cauchy-Schwarz."""
_MIN_NORM, _MAX_NORM = 1e-12, 1e12
"""Range of norms whose squares are safe in float32. A typical row has a norm near 1."""
_BOUND_SLACK = 1 + 2.0**-16
"""Multiplier that covers rounding in the bounds themselves."""


class QuantizerSpec(NamedTuple):
    """Parameters that map coordinates to integer codes.

    Attributes
    ----------
    bit_width : int
        INT8, INT16 or BINARY.
    center : Float64Array
        Value subtracted from each column or, for BINARY, its reference value. Shape (n_columns,).
    multipliers : Float64Array
        Multiplier of each centred column, of shape (n_columns,). Empty for BINARY.
    alternatives : Float64Array
        For BINARY, the second value of each column. Empty if all non-reference values are equivalent.
    """

    bit_width: int
    center: Float64Array
    multipliers: Float64Array
    alternatives: Float64Array


class QuantizedRows(NamedTuple):
    """Quantized rows in strips, zero-padded to fill the last strip. Per-row arrays have shape (n_strips × n_lanes,).

    Attributes
    ----------
    strips : PackedWords
        Packed codes, of shape (n_strips, n_words, n_lanes).
    scales : Float32Array
        Multiplier that converts each row's codes to x̂.
    squared_norms : Float32Array
        |x̂|² or, for BINARY, the number of set bits.
    norms : Float32Array
        Upper bound on |x̂|.
    residuals : Float32Array
        Bound on the quantization error, as defined in the module docstring.
    starts : PackedWords
        For INT8 queries, the initial accumulator value that cancels the offset of 128 in each byte of an indexed row.
    """

    strips: PackedWords
    scales: Float32Array
    squared_norms: Float32Array
    norms: Float32Array
    residuals: Float32Array
    starts: PackedWords


@inline_kernel
def prefetch_point(scaling_spec: ScalingSpec, point: int) -> None:
    """Prefetch the values that `scaling_spec` stores for `point`."""
    row_bytes = scaling_spec.values.strides[0]
    start = get_stored_row(scaling_spec, point) * row_bytes
    for byte in range(start, start + row_bytes, 64):
        prefetch_cache_line(scaling_spec.values, byte)


@inline_kernel
def _quantize_numeric_row(
    quantizer: QuantizerSpec,
    values: Float64Array,
    bit_patterns: NDArray[np.int64],
    codes: PackedWords,
    quantized: QuantizedRows,
    i: int,
) -> None:
    """Quantize `values` into `codes`, and store the statistics of row `i` in `quantized`.

    `bit_patterns` is an int64 view of `values`, on which the maximum is faster to compute. Both have one extra element.
    """
    column_count, squared_norm, max_pattern = len(quantizer.center), 0.0, 0
    for j in range(column_count):
        value = (values[j] - quantizer.center[j]) * quantizer.multipliers[j]
        values[j], squared_norm = value, add_reassociable(squared_norm, value * value)
    norm = np.sqrt(squared_norm)
    if not _MIN_NORM < norm < _MAX_NORM:
        quantized.residuals[i] = 2 * _MIN_NORM if norm <= _MIN_NORM else np.inf
        for j in range(column_count):
            codes[j] = 0
        return
    gain = _INT16_NORM / norm
    if quantizer.bit_width == INT8:
        for j in range(column_count):
            max_pattern = max(max_pattern, bit_patterns[j] & 0x7FFFFFFFFFFFFFFF)
        bit_patterns[column_count] = max_pattern
        gain = 127 / values[column_count]
    squared_code_norm = code_error_product = squared_error = 0.0
    for j in range(column_count):
        code = np.rint(values[j] * gain)
        codes[j], error = np.int32(code), values[j] * gain - code
        squared_code_norm = add_reassociable(squared_code_norm, code * code)
        code_error_product, squared_error = (
            add_reassociable(code_error_product, code * error),
            add_reassociable(squared_error, error * error),
        )
    scale = np.float64(np.float32((1 + code_error_product / squared_code_norm) / gain))
    quantized.scales[i], quantized.squared_norms[i] = scale, scale * scale * squared_code_norm
    quantized.norms[i] = scale * np.sqrt(squared_code_norm) * _BOUND_SLACK
    quantized.residuals[i] = (
        np.sqrt(squared_error) / gain * _BOUND_SLACK + 2.0**-22 * norm
    )  # the scale itself was rounded
    if quantizer.bit_width == INT8:
        code_sum = 0
        for j in range(column_count):
            code_sum += codes[j]
        quantized.starts[i] = -128 * code_sum


@inline_kernel
def _quantize_binary_row(
    quantizer: QuantizerSpec, values: Float64Array, codes: PackedWords, quantized: QuantizedRows, i: int
) -> None:
    """Binarize `values` into `codes`, and store the statistics of row `i` in `quantized`."""
    set_bit_count = unexpected_count = 0
    for j in range(len(quantizer.center)):
        is_set = values[j] != quantizer.center[j]
        codes[j] = is_set
        set_bit_count += is_set
    for j in range(len(quantizer.alternatives)):
        unexpected_count += (values[j] != quantizer.center[j]) & (values[j] != quantizer.alternatives[j])
    quantized.scales[i], quantized.squared_norms[i], quantized.residuals[i] = 1, set_bit_count, unexpected_count


@kernel
def _quantize_range(
    quantizer: QuantizerSpec, scaling_spec: ScalingSpec, start: int, end: int, xor_mask: int, quantized: QuantizedRows
) -> None:
    """Quantize rows `start:end`. Word w holds columns w, w + word_count, ..., so that packing vectorizes."""
    bit_width, (_, word_count, lane_count) = quantizer.bit_width, quantized.strips.shape
    values = np.empty(len(quantizer.center) + 1)
    bit_patterns, codes, row = (
        values.view(np.int64),
        np.zeros(32 // bit_width * word_count, np.int32),
        np.empty(word_count, np.int32),
    )
    for i in range(start, end):
        compute_coordinates(scaling_spec, i, values)
        prefetch_point(scaling_spec, min(i + 2, end - 1))
        if bit_width == BINARY:
            _quantize_binary_row(quantizer, values, codes, quantized, i)
        else:
            _quantize_numeric_row(quantizer, values, bit_patterns, codes, quantized, i)
        strip, lane = quantized.strips[i // lane_count], np.uint64(i % lane_count)
        if bit_width == INT16:  # two fields per word are cheaper to pack in the pass that stores them
            high_codes = codes[word_count:]
            for word in range(word_count):
                strip[word, lane] = (codes[word] & 0xFFFF) | (high_codes[word] << 16)
            continue
        for word in range(word_count):
            row[word] = xor_mask
        for field_index in range(32 // bit_width):
            first_column, mask, shift = (
                np.uint64(field_index * word_count),
                np.int32((1 << bit_width) - 1),
                (field_index * bit_width) & 31,
            )
            for word in range(word_count):
                row[word] ^= (codes[first_column + np.uint64(word)] & mask) << shift
        for word in range(word_count):
            strip[word, lane] = row[word]


def quantize_rows(
    quantizer: QuantizerSpec, rows: LazyCoordinates, lane_count: int, *, are_queries: bool
) -> QuantizedRows:
    """Quantize rows in parallel.

    Parameters
    ----------
    quantizer : QuantizerSpec
        Quantization parameters.
    rows : LazyCoordinates
        Coordinates, of shape (n_rows, n_columns).
    lane_count : int
        Rows per strip.
    are_queries : bool
        Whether the rows are queries. INT8 codes are signed for queries, and offset by 128 for indexed rows.

    Returns
    -------
    QuantizedRows
        Packed codes and per-row statistics.
    """
    if rows.width != len(quantizer.center):
        raise ValueError(f"rows has {rows.width} columns; expected {len(quantizer.center)} to match the quantizer.")
    strip_count, word_count = -(-len(rows) // lane_count), -(-rows.width * quantizer.bit_width // 32)
    scales, squared_norms, norms, residuals = np.zeros((4, strip_count * lane_count), np.float32)
    starts = np.zeros(strip_count * lane_count, np.int32)
    quantized = QuantizedRows(
        _allocate_aligned(strip_count, word_count, lane_count), scales, squared_norms, norms, residuals, starts
    )
    quantized.strips[-1:] = 0
    xor_mask = 0x80808080 if quantizer.bit_width == INT8 and not are_queries else 0

    def quantize_chunk(chunk: slice) -> None:
        _quantize_range(quantizer, rows.scaling_spec, chunk.start, chunk.stop, xor_mask, quantized)

    map_chunks(quantize_chunk, len(rows), rows.width, lane_count)
    return quantized


def _allocate_aligned(*shape: int) -> PackedWords:
    """Allocate an int32 array aligned to a 64-byte cache line, because a load across two lines costs twice as much."""
    size = shape[0] * shape[1] * shape[2]
    buffer = np.empty(size + 16, np.int32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)
