"""Inference of column types and roles (target, identifier, feature) from untyped values."""
