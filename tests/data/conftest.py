"""Fixtures that write test data to temporary files and load it."""

import pytest

from nnfuse.data import DataSource, load_table


@pytest.fixture
def source(tmp_path):
    """Return a function that writes text or bytes to a file and returns its `DataSource`."""

    def write_source(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return DataSource(str(path), **options)

    return write_source


@pytest.fixture
def read(source):
    """Return a function that writes text or bytes to a file and loads it as a `Table`."""

    def load_content(content, name="data.csv", **options):
        return load_table(source(content, name, **options))

    return load_content


@pytest.fixture
def one_feature(read):
    """Return a function that loads a table whose first column, `v` by default, holds the given values."""

    def load_column(values, separator=",", title="v", **options):
        rows = [[f'"{value}"', f"{row * 7 % 5}", "ab"[row % 2]] for row, value in enumerate(values)]
        return read("\n".join(separator.join(row) for row in [[title, "w", "class"], *rows]), **options)

    return load_column
