"""The implementation of the `fit`, `predict`, `evaluate` and `describe` commands, without argument parsing."""
