"""Reference implementations written from the formulas in docs/, simple rather than fast.

They use no nnfuse code, except the plain Python function of a metric that is defined as one.
"""
