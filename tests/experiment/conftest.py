"""Fixtures for the experiment tests."""

import pytest

from tests.experiment_fixtures import (  # noqa: F401
    blobs,
    patients,
    read_score_tables,
    start_process,
    user_module,
    wait_until,
    write_file,
)


@pytest.fixture
def run_study(cli, write_file, blobs):  # noqa: F811
    """Write c.yaml, and return a function that runs it into `out` and returns the standard error text."""
    write_file("c.yaml", "dataset: blobs.csv\nk: [1, 3]")
    return lambda *options, status=0: cli("run", "c.yaml", "-o", "out", "--no-report", *options, status=status).stderr
