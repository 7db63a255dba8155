"""Backend selection for the search tests."""

import pytest

from nnfuse.search import small_table


@pytest.fixture(autouse=True)
def backend_family(request, monkeypatch):
    """Disable the small-table search so that small inputs exercise the other backends, unless parametrized."""
    family = getattr(request, "param", "indexed")
    if family == "indexed":
        monkeypatch.setattr(small_table, "MAX_ROWS", 0)
    return family
