"""Test that small files which expand beyond the size limits are rejected within bounded memory and CPU time."""

import gzip
import io
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nnfuse import limits
from nnfuse.exceptions import InputError

RESOURCE_LIMITED_MAIN = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from nnfuse.cli import main
main()
"""


def make_gzip_bomb():
    return gzip.compress(b"1,2,a\n" * 2**22) * 400


def make_workbook(fill):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    fill(workbook.active)
    workbook.save(file)
    return file


def make_workbook_with_distant_cell():
    return make_workbook(lambda sheet: (sheet.cell(1, 1, 1), sheet.cell(1_048_576, 16_384, 1))).getvalue()


def make_workbook_with_members(members):
    file = io.BytesIO()
    with zipfile.ZipFile(make_workbook(lambda sheet: sheet.append(["x"]))) as old, zipfile.ZipFile(file, "w", 8) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
    return file.getvalue()


def make_padded_workbook():
    return make_workbook_with_members({"xl/worksheets/sheet1.xml": b" " * (130 * limits.MIB)})


def make_workbook_with_repeated_string():
    rows = b'<row><c t="s"><v>0</v></c></row>' * 100_000
    return make_workbook_with_members(
        {
            "xl/sharedStrings.xml": b"<sst><si><t>" + b"a" * 30_000 + b"</t></si></sst>",
            "xl/worksheets/sheet1.xml": b"<worksheet><sheetData>" + rows + b"</sheetData></worksheet>",
        }
    )


def make_parquet_bomb():
    file, group = io.BytesIO(), pa.table({"x": np.zeros(2**20, np.int8), "class": np.zeros(2**20, np.int8)})
    with pq.ParquetWriter(file, group.schema) as writer:
        for _ in range(20):
            writer.write_table(group)
    return file.getvalue()


def make_sparse_arff():
    attributes = "".join(f"@attribute x{n} real\n" for n in range(20_000))
    return f"@relation r\n{attributes}@data\n".encode() + b"{}\n" * 100_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")
@pytest.mark.parametrize(
    "make_content",
    [
        make_gzip_bomb,
        make_workbook_with_distant_cell,
        make_padded_workbook,
        make_workbook_with_repeated_string,
        make_parquet_bomb,
        make_sparse_arff,
    ],
)
def test_decompression_bomb_is_rejected(tmp_path, make_content):
    (tmp_path / "bomb").write_bytes(make_content())
    process = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_MAIN, "describe", tmp_path / "bomb"], capture_output=True, text=True
    )
    assert process.returncode == 2, process.stderr
    assert "the limit" in process.stderr


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_ELEMENTS", 50), ("MAX_COLUMNS", 2), ("MAX_LINE_BYTES", 8), ("MAX_UNCOMPRESSED_BYTES", 100)],
)
def test_each_size_limit_is_enforced(read, monkeypatch, limit, value):
    content = gzip.compress(b"x,y,class\n" + b"1.5,2,a\n2.5,1,b\n" * 20)
    assert len(read(content).labels) == 40
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match="the limit"):
        read(content)
