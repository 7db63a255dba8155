"""Test that random tables written by other libraries, in each format and dialect, are read back unchanged."""

import contextlib
import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nnfuse.data.readers import arff, delimited, parquet
from nnfuse.exceptions import InputError

CATEGORIES = [
    "red",
    "dark blue",
    "a,b",
    "x;y",
    "it's",
    'say "hi"',
    "crème",
    "=1+1",
    "50%_a",
    "<b>",
    "{z}",
    "back\\slash",
]


def make_random_frame(rng):
    rows, columns = rng.integers(30, 70), {}
    for position in range(rng.integers(2, 7)):
        kind = "float" if position == 0 else rng.choice(["float", "whole", "word"])
        if kind == "float":
            column = pd.Series(rng.normal(0, 10.0 ** rng.integers(0, 5), rows).round(rng.choice([1, 2, 5])))
        elif kind == "whole":
            column = pd.Series(rng.integers(-5, 9, rows), dtype="Int64")
        else:
            column = pd.Series(rng.choice(rng.choice(CATEGORIES, 3, replace=False), rows), dtype=object)
        columns[f"{kind} é{position}"] = column.mask(rng.random(rows) < rng.choice([0, 0.15]))
    return pd.DataFrame(columns | {"class": rng.choice(rng.choice(CATEGORIES, 3, replace=False), rows)})


def assert_table_matches_frame(table, frame, *, has_header=True):
    assert [table.classes[label] for label in table.labels] == frame["class"].tolist()
    for feature, values, (name, column) in zip(table.features, table.values.T, frame.iloc[:, :-1].items(), strict=True):
        assert feature.name == name or not has_header
        if name.startswith("word"):
            assert [None if np.isnan(code) else feature.categories[int(code)] for code in values] == [
                None if pd.isna(value) else value for value in column
            ]
        else:
            assert feature.kind == "numeric"
            assert_allclose(values, column.to_numpy(float, na_value=np.nan), rtol=0, atol=0)
    assert table.values.flags.c_contiguous


def serialize_delimited(frame, rng):
    separator, header = rng.choice(list(",;\t| ")), rng.random() < 0.7
    end = rng.choice(["\n", "\r\n"])
    text = frame.to_csv(
        index=False,
        sep=separator,
        header=header,
        decimal=rng.choice([".", ","]),
        na_rep=rng.choice(["?", "NA", "<null>", "n/a"] + [""] * (separator != " ") * 3),
        quoting=csv.QUOTE_ALL if rng.random() < 0.3 else csv.QUOTE_MINIMAL,
        lineterminator=end,
    )
    lines = text.split(end)
    for _ in range(rng.choice([0, 3])):
        lines.insert(rng.integers(len(lines)), rng.choice(["", separator * (frame.shape[1] - 1)]))
    if header and rng.random() < 0.3:
        lines = ["Measurements", "", *lines]
    content = end.join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    return (gzip.compress(content) if rng.random() < 0.2 else content), header


def serialize_arff(frame, rng):
    def quote_text(text):
        quote = rng.choice(["'", '"'])
        return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote

    lines, default_values = ["% made up", "@RELATION test"], []
    for name, column in frame.items():
        categories = sorted(column.dropna().unique()) if name.startswith(("word", "class")) else None
        kind = (
            f"{{ {', '.join(map(quote_text, categories))} }}"
            if categories
            else rng.choice(["REAL", "numeric", "integer [0, 9]"])
        )
        lines.append(f"@attribute {quote_text(name)}\t{kind}")
        default_values.append(categories[0] if categories else 0)
    lines.append("@data")
    for row in frame.itertuples(index=False):
        fields = [
            "?" if pd.isna(value) else quote_text(value) if isinstance(value, str) else str(value) for value in row
        ]
        sparse = [
            f"{index} {fields[index]}"
            for index, value in enumerate(row)
            if pd.isna(value) or value != default_values[index]
        ]
        lines.append(f"{{{', '.join(sparse)}}}" if rng.random() < 0.3 else rng.choice([",", " , "]).join(fields))
    return "\n".join(lines).encode(rng.choice(["utf-8", "cp1252"])), True


def serialize_excel(frame, rng):
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        frame.to_excel(writer, index=rng.random() < 0.5, startrow=rng.integers(3), startcol=rng.integers(3))
        for row in writer.book.active.iter_rows():
            for cell in row:
                cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    return file.getvalue(), True


def serialize_parquet(frame, rng):
    return frame.to_parquet(index=rng.random() < 0.5), True


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 700)
    monkeypatch.setattr(arff, "ELEMENTS_PER_CHUNK", 100)
    monkeypatch.setattr(parquet, "ELEMENTS_PER_CHUNK", 100)


@pytest.mark.parametrize(
    ("write", "count"),
    [(serialize_delimited, 120), (serialize_arff, 30), (serialize_excel, 20), (serialize_parquet, 20)],
)
def test_random_table_round_trips(read, write, count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        frame = make_random_frame(rng)
        content, has_header = write(frame, rng)
        assert_table_matches_frame(read(content, f"seed{seed}"), frame, has_header=has_header)


@pytest.mark.parametrize(
    ("write", "count"),
    [(serialize_delimited, 120), (serialize_arff, 60), (serialize_excel, 30), (serialize_parquet, 60)],
)
def test_corrupt_file_loads_or_raises_input_error(read, write, count):
    loaded_count = 0
    for seed in range(count):
        rng = np.random.default_rng(seed)
        content = bytearray(write(make_random_frame(rng), rng)[0])
        for _ in range(rng.integers(1, 4)):
            start = rng.integers(len(content) + 1)
            inserted_bytes = rng.choice(list(b"\"',;\n\r\t {}%@#.-e0\xff\0"), rng.integers(3)).tolist()
            content[start : start + rng.choice([0, len(inserted_bytes), 10, 10**6])] = inserted_bytes
        with contextlib.suppress(InputError):
            assert not np.isinf(read(bytes(content), f"seed{seed}").values).any()
            loaded_count += 1
    assert loaded_count < count


def test_all_parsing_paths_give_identical_floats(read):
    numbers = np.random.default_rng(0).normal(size=50) * 1e-3
    rows = [f"{number!r};{'ab'[row % 2]}\n" for row, number in enumerate(numbers.tolist())]
    plain = "x;class\n" + "".join(rows)
    for other in (plain.replace(".", ","), plain + "missing;\n", plain + "\n\n"):
        assert read(other).checksum == read(plain).checksum
    assert_allclose(read(plain).values[:, 0], numbers, rtol=1e-11)
