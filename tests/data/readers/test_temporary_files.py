"""The lifetime of the temporary file of a compressed binary table."""

import gc
import gzip
import tempfile
from dataclasses import replace

import pandas as pd
import pytest

from nnfuse.data import DataSource
from nnfuse.data.readers.format_detection import open_raw_table


def test_extracted_file_is_deleted_with_the_last_copy_of_its_table(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    path = tmp_path / "table.parquet.gz"
    path.write_bytes(gzip.compress(pd.DataFrame({"x": [1.5, 2.5], "label": ["a", "b"]}).to_parquet()))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table_copy = replace(open_raw_table(DataSource(str(path))))
    gc.collect()
    assert next(table_copy.iter_chunks(set())).columns[0].tolist() == [1.5, 2.5]
    del table_copy
    gc.collect()
    assert list(tmp_path.iterdir()) == [path]
