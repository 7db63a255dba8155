"""Persistence of fitted models: the model file format, and migrations from its earlier versions."""
