"""JIT compilation with numba: kernel decorators, the on-disk cache, signal handling and SIMD intrinsics."""

from nnfuse.jit.cache import TARGET_FEATURES
from nnfuse.jit.decorators import compact_kernel, get_time_excluding_jit, inline_kernel, kernel

__all__ = ["TARGET_FEATURES", "compact_kernel", "get_time_excluding_jit", "inline_kernel", "kernel"]
