"""Test subheader rows (units, codes, survey questions) and Orange's column declarations."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnfuse.data import Feature, Schema, stream_queries

BODY = [f"{row % 7}.5,{row % 3},{'ab'[row % 2]}" for row in range(8)]


@pytest.mark.parametrize("rows", [3, 8])
@pytest.mark.parametrize(
    "subheaders",
    [
        ["continuous,continuous,discrete", ",,class"],
        ["c,c,d", ",,"],
        ["float,int,str", ",,class"],
        ["cm,1/s,", "LEN,RATE,GRP"],
        ["size,How often?,Which one?", '"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}","{""ImportId"":""QID3""}"'],
        ["How large is it?,How often?,Which one?", "Response,Response,Open-Ended Response"],
    ],
)
def test_subheader_rows_are_skipped(read, source, subheaders, rows):
    text = "\n".join(["size,rate,kind", *subheaders, *BODY[:rows]])
    table = read(text)
    assert table.checksum == read("\n".join(["size,rate,kind", *BODY[:rows]])).checksum
    assert table.schema.columns == ("size", "rate", "kind")
    assert "under the header (lines 2, 3)" in table.notes[0] or subheaders[1] == ",,"
    assert next(stream_queries(source(text), table.schema)).values.tolist() == table.values.tolist()


def test_unit_row_below_incomplete_header_is_not_the_header(read):
    assert read("\n".join(["size,,kind", "cm,kg,-", *BODY])).schema.columns == ("size", "column2", "kind")
    assert read("\n".join(["Measured,,Known", "size,rate,kind", *BODY])).schema.columns == ("size", "rate", "kind")


def test_orange_header_declares_types_and_roles(read):
    rows = [f"{'ab'[row % 2]}\t{row % 3}\tn{row % 2}\t{row}.5\t{row % 2}" for row in range(6)]
    table = read("\n".join(["kind\tlegs\tnote\tsize\tspare", "a b\td\tstring\tc\tc", "class\t\tmeta\t\tignore", *rows]))
    assert (table.target_name, [(feature.name, feature.kind) for feature in table.features]) == (
        "kind",
        [("legs", "nominal"), ("size", "numeric")],
    )
    nominal_table = read("age\tlenses\ndiscrete\tdiscrete\n\tclass\nyoung\tsoft\nold\thard\nyoung\thard\n")
    assert (nominal_table.classes, nominal_table.features[0].categories) == (("hard", "soft"), ("old", "young"))


def test_single_letter_rows_are_not_an_orange_header(read):
    assert len(read("p,q,class\nc,d,s\ni,m,c\nc,d,s\ni,d,c\n").labels) == 4


ORANGE_ROWS = ["yes\t1\t1.5\tred", "no\t2\t~\tblue", "yes\t~\t3.5\t?", "no\t1\t4.5\tred"]


@pytest.mark.parametrize(
    "header",
    [
        "buy\tdoors\tmass\tcolor\nd\td\tc\td\nc\t\t\t",
        "buy\tdoors\tmass\tcolor\nd\td\tn\td\nc",
        "buy\tdoors\tmass\tcolor\ncategorical\tcategorical\tnumeric\tcategorical\nclass\t\t\t",
        "buy\tdoors\tmass\tcolor\nno yes\t1 2\tcontinuous\tred blue\nclass\t\tlabel=Body\\ mass\t",
        "buy\tdoors\tmass\tcolor\n\td\t\t\nc\t\t\t",
        "cD#buy\tD#doors\tC#mass\tcolor",
    ],
)
def test_orange_header_variants_give_the_same_table(read, source, header):
    text = "\n".join([header, *ORANGE_ROWS])
    table = read(text, "data.tab")
    assert (table.target_name, table.classes) == ("buy", ("no", "yes"))
    assert [(feature.name, feature.categories) for feature in table.features] == [
        ("doors", ("1", "2")),
        ("mass", ()),
        ("color", ("blue", "red")),
    ]
    expected = [[0, 1.5, 1], [1, np.nan, 0], [np.nan, 3.5, np.nan], [0, 4.5, 1]]
    assert_array_equal(table.values, expected)
    assert_array_equal(next(stream_queries(source(text), table.schema)).values, expected)


@pytest.mark.parametrize(
    ("subheader", "target"), [("d\td\td\td\nc\t\t\t", "p"), ("\t\t\t\nc\t\t\t", "p"), ("d\td\td\td\n\t\t\t", "s")]
)
def test_orange_one_letter_header_is_not_data(read, subheader, target):
    table = read(f"p\tq\tr\ts\n{subheader}\n" + "x\tu\tv\tx\ny\tv\tu\ty\n" * 3)
    assert (table.target_name, table.classes, len(table.labels)) == (target, ("x", "y"), 6)


def test_orange_string_is_neither_feature_nor_target(read):
    table = read("mass\tbuy\tnote\nc\td\tstring\n\t\t\n" + "1.5\tyes\tu\n2.5\tno\tv\n" * 2)
    assert (table.target_name, [feature.name for feature in table.features]) == ("buy", ["mass"])


def test_model_with_orange_prefixes_in_its_names_still_matches(source):
    schema = Schema((Feature("C#mass", "numeric"),), "cD#buy", columns=("C#mass", "cD#buy"))
    assert next(stream_queries(source("C#mass,cD#buy\n1.5,yes\n"), schema)).values.tolist() == [[1.5]]
