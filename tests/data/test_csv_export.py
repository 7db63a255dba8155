"""Test formula escaping in CSV output."""

import csv
import io

import pandas as pd
import pytest

from nnfuse.data.csv_export import to_csv, unescape_formula


def export_and_parse(frame):
    return list(csv.reader(io.StringIO(to_csv(frame), newline="")))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "-1+1", "@x", "\tx", " =1", "'=1"])
def test_formula_escaping_round_trips(text, dtype):
    (name,), (value,), (other,) = export_and_parse(pd.DataFrame({text: pd.Series([text, "plain"], dtype=dtype)}))
    assert (name, value, other) == (f"'{text}", f"'{text}", "plain")
    assert unescape_formula(value) == text


@pytest.mark.parametrize("text", ["-1", "+2.5", "-1e-3", "a=b", "'quoted'", "'-1'", "'+'", "<b>"])
def test_numbers_and_plain_text_are_not_escaped(text):
    assert export_and_parse(pd.DataFrame({"a": [text], "b": [-1.5]})) == [["a", "b"], [text, "-1.5"]]
    assert unescape_formula(text) == text


def test_carriage_return_does_not_start_a_row():
    assert len(export_and_parse(pd.DataFrame({"a": ["x\r=1+1"]}))) == 2
