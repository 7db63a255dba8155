"""Measure the speed, memory use and accuracy of nnfuse. Run with `python -m benchmarks`."""
