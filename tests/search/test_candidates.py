"""Buffer sizes of the candidate filter, whose kernels check no bounds."""

from types import SimpleNamespace

from nnfuse.jit.simd import LANES
from nnfuse.search.kd_tree import candidates
from nnfuse.search.kd_tree.build import TILE_SIZE


def test_pending_buffer_holds_worst_case_before_merge():
    deferred_count = max(
        count
        for count in range(10 * TILE_SIZE)
        if not candidates.should_merge_bounds.py_func(SimpleNamespace(pending_counts=[count]), 0, 10**6)
    )
    sparse_tile_count, bulk_tile_count, padding_count = candidates._MIN_BULK_MERGE_ROWS - 1, TILE_SIZE, LANES
    assert deferred_count + sparse_tile_count + bulk_tile_count + padding_count <= candidates.PENDING_CAPACITY
