"""Fixtures for the config tests."""

from tests.experiment_fixtures import blobs, patients, write_file  # noqa: F401
