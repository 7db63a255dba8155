"""Target selection, identifier detection and reserved columns."""

import numpy as np
import pandas as pd
import pytest

from nnfuse.data import load_table, parse_dropped_dates
from nnfuse.exceptions import InputError

ROW_COUNT = 120
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("n", range(1, ROW_COUNT + 1)),
        ("n", range(ROW_COUNT, 0, -1)),
        ("n", range(1000, 1000 + 10 * ROW_COUNT, 10)),
        ("n", RNG.permutation(ROW_COUNT) + 5000),
        ("n", np.sort(RNG.choice(3 * ROW_COUNT, ROW_COUNT, replace=False))),
        ("n", [f"{row:05}" for row in range(ROW_COUNT)]),
        ("", [row % 50 for row in range(ROW_COUNT)]),
        ("Unnamed: 0", [row % 50 for row in range(ROW_COUNT)]),
        ("CustomerID", RNG.integers(10**6, 10**9, ROW_COUNT)),
        ("patient_id", [row // 3 for row in range(ROW_COUNT)]),
        ("order no", RNG.choice(10**6, ROW_COUNT, replace=False)),
        ("order date", RNG.integers(45000, 45400, ROW_COUNT)),
        ("animal", [f"beast {max(row, 1)}" for row in range(ROW_COUNT)]),
    ],
)
def test_identifiers_are_dropped_and_logged_unless_kept(one_feature, caplog, title, values):
    name = title or "column1"
    with caplog.at_level("INFO", "nnfuse"):
        table = one_feature(values, title=title)
    assert [feature.name for feature in table.features] == ["w"]
    assert [dropped.name for dropped in table.dropped] == [name]
    assert table.get_row_names() == [str(value) for value in values]
    assert f"Dropped column '{name}'" in caplog.text
    assert one_feature(values, title=title, keep=name).features[0].name == name


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("weight", RNG.normal(size=ROW_COUNT)),
        ("weight", np.sort(RNG.normal(size=ROW_COUNT))),
        ("price", RNG.choice(900_000, ROW_COUNT, replace=False) + 100_000),
        ("price", np.sort(RNG.choice(900_000, ROW_COUNT, replace=False))),
        ("salary", RNG.integers(45000, 45400, ROW_COUNT)),
        ("acid", RNG.choice(1000, ROW_COUNT, replace=False)),
        ("shop_id", RNG.integers(0, 5, ROW_COUNT)),
        ("town", [f"town {row % 30}" for row in range(ROW_COUNT)]),
    ],
)
def test_measurements_and_categories_are_not_dropped(one_feature, title, values):
    assert one_feature(values, title=title).dropped == ()


@pytest.mark.parametrize(
    "values", [["1970-01-03", "", "1970-02-01"], ["3/1/1970", "?", "1/2/1970"], [25571, "", 25600]]
)
def test_dropped_dates_can_be_parsed(one_feature, values):
    days = parse_dropped_dates(one_feature(values, title="date", dates="day-first"))
    np.testing.assert_array_equal(days["date"], [2, np.nan, 31])


def test_long_identifiers_keep_every_digit(one_feature):
    values = [str(10**18 + 12345 * row) for row in range(10)]
    assert one_feature(values, title="id").get_row_names() == values


@pytest.fixture
def frame():
    """Return 60 rows with continuous, nominal and integer columns."""
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {"x": rng.normal(size=60), "grade": rng.choice(["a", "b"], 60), "fold": np.arange(60) % 12 + 1}
        | {"price": rng.normal(size=60), "age": rng.integers(20, 90, 60)}
    )


@pytest.mark.parametrize("last_column", ["price", "age"])
def test_continuous_last_column_is_rejected_as_target(read, frame, last_column):
    text = frame[["x", "grade", last_column]].to_csv(index=False)
    with pytest.raises(InputError, match=rf"last column, '{last_column}'.*'grade' \(2 values\).*--target grade"):
        read(text)
    for target in ("grade", "GRADE", 2, "2"):
        assert read(text, target=target).classes == ("a", "b")


@pytest.mark.parametrize(
    ("title", "values", "reason"),
    [
        ("year", [2007, 2008, 2009], "holds years"),
        ("season", [2007, 2008], "holds years"),
        ("n_visits", [0, 1, 2], "a count"),
        ("eggs", [0, 0, 0, 0, 0, 0, 1, 1, 1, 2, 3, 5], "a count"),
        ("id", [1, 2, 3, 4], "an identifier"),
        ("site_id", ["p", "q", "r"], "an identifier"),
        ("sex", ["male", "female", "male", "female", "male", ""], "no value in 10 of 60 rows"),
    ],
)
def test_implausible_default_target_is_rejected_if_alternative_exists(read, frame, title, values, reason):
    ambiguous_frame = frame.assign(**{title: np.resize(values, 60)}).rename(columns={"grade": "bird"})
    text = ambiguous_frame[["bird", "x", title]].to_csv(index=False)
    with pytest.raises(InputError, match=rf"{reason}.*'bird' \(2 values\).*--target bird.*--target {title}"):
        read(text)
    assert read(text, target=title).target_name == title
    assert read(ambiguous_frame[["x", title]].to_csv(index=False)).target_name == title


@pytest.mark.parametrize(
    ("title", "values"),
    [
        ("class_id", [1, 2, 3]),
        ("quality", [5, 5, 5, 5, 6, 6, 7, 3, 4, 8]),
        ("paid", ["yes", "no", ""]),
        ("v", range(6)),
    ],
)
def test_categorical_last_column_is_default_target(read, frame, title, values):
    text = frame[["grade", "x"]].rename(columns={"grade": "colour"}).assign(**{title: np.resize(values, 60)})
    assert read(text.to_csv(index=False)).target_name == title


@pytest.mark.parametrize("target", [None, "price"])
@pytest.mark.parametrize("number_format", ["{:.2f}", "{:.0f}", "${:,.0f}"])
def test_continuous_class_target_suggests_regression(read, frame, target, number_format):
    text = frame[["x"]].assign(price=(frame["price"] * 5e4 + 3e5).map(number_format.format)).to_csv(index=False)
    with pytest.raises(InputError, match="For regression, use") as error:
        read(text, target=target)
    assert "nominal" not in str(error.value)


@pytest.mark.parametrize("labels", [["ALL", "AML"], [0, 1]])
@pytest.mark.parametrize("label_row_index", [0, 1, 4])
@pytest.mark.parametrize("target", [None, "class"])
@pytest.mark.parametrize("has_header", [True, False])
def test_transposed_table_is_rejected(read, labels, label_row_index, target, has_header):
    rows = [[f"g{gene}", *RNG.normal(size=8).round(2)] for gene in range(4)]
    rows.insert(label_row_index, ["class", *labels * 4])
    rows = [["gene", *(f"s{sample}" for sample in range(8))]] * has_header + rows
    with pytest.raises(InputError, match="looks transposed"):
        read("\n".join(",".join(map(str, row)) for row in rows), target=target)


def test_row_named_class_does_not_imply_transposition(read):
    rows = [f"{word},{row % 2},0,1,1,{row // 2 % 2}" for row, word in enumerate(["a", "class", *"cdefghij"])]
    assert len(read("\n".join(["word,p,q,r,s,noun", *rows])).labels) == 10


def test_identifier_cardinality_includes_alphanumeric_values(one_feature):
    values = [f"{300 + row // 2}{'A' * (row >= 100)}" for row in range(ROW_COUNT)]
    assert "60 distinct values in 120 rows" in one_feature(values, title="mouse_id").dropped[0].reason


@pytest.mark.parametrize(
    "values",
    [
        ("9/13/2020", "10/1/2020", "1/2/2021"),
        ("9:05 AM", "11:30 AM", "1:00 PM"),
        (2, 10, 11.5),
        ("2023Q4", "2024Q1", "2024Q2"),
    ],
)
def test_time_column_is_encoded_chronologically(source, values):
    text = "when,x,class\n" + "".join(f"{values[n]},{row}.5,{'ab'[row % 2]}\n" for row, n in enumerate([1, 0, 2, 1]))
    table = load_table(source(text), time="when")
    assert (table.reserved_columns["when"].tolist(), len(table.features)) == ([1, 0, 2, 1], 1)
    with pytest.raises(InputError, match="line 2, column 'when': 'soon' is not a date"):
        load_table(source("when,x,class\nsoon,1.5,a\nlater,2.5,b\n"), time="when")


def test_non_final_class_column_requires_explicit_target(read):
    with pytest.raises(InputError, match=r"--target class.*--target habitat"):
        read("class,size,habitat\ne,1.5,wood\np,2.5,grass\n")


def test_empty_last_column_is_not_the_target(read):
    table = read("x,kind,remarks\n1.5,1.1,\n2.5,1.10,\n")
    assert (table.classes, table.dropped) == (("1.1", "1.10"), (("remarks", "empty"),))


def test_reserved_columns_are_encoded_in_sorted_order(source, frame):
    table = load_table(source(frame[["x", "grade", "fold"]].to_csv(index=False)), reserved_columns=["fold"])
    assert (table.target_name, [feature.name for feature in table.features]) == ("grade", ["x"])
    assert table.reserved_columns["fold"].tolist() == (frame["fold"] - 1).tolist()
    with pytest.raises(InputError, match="line 3, column 'fold'"):
        load_table(source("fold,x,class\n1,1.5,a\n,2.5,b\n"), reserved_columns=["fold"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "grde"}, "Did you mean 'grade'"),
        ({"target": 0}, "numbered 1 to 5"),
        ({"target": "price"}, "continuous"),
        ({"target": "grade", "drop": "nope"}, "drop: .* no column 'nope'"),
        ({"target": "grade", "drop": "grade"}, "both target and drop"),
        ({"target": "grade", "nominal": "age", "numeric": "age"}, "both nominal and numeric"),
        ({"target": "grade", "drop": ["x", "fold", "price", "age"]}, "no features"),
    ],
)
def test_invalid_column_options_are_rejected(read, frame, options, message):
    with pytest.raises(InputError, match=message):
        read(frame.to_csv(index=False), **options)


def test_checksum_depends_only_on_content(read):
    text = "x,y,class\n0,2,a\n3,,b\n"
    assert read(text).checksum == read("p;q;r\n-0,0;2;a\n3;NA;b\n").checksum
    changed = [read(text.replace("3", "4")), read(text.replace(",b", ",c")), read(text, nominal="x"), read(text)]
    assert len({table.checksum for table in changed}) == 4


@pytest.mark.parametrize("distinct_count", [60, 35])
@pytest.mark.parametrize(
    "template", ["The parcel came {} days late and was wet", "荷物が{}日遅れて届き、箱も濡れていました"]
)
def test_free_text_message_suggests_embedding(read, caplog, template, distinct_count):
    frame = pd.DataFrame({"review": [template.format(row % distinct_count) for row in range(60)], "label": [0, 1] * 30})
    with pytest.raises(InputError, match=r"'review' \(free text\).*embed it") as raised:
        read(frame.to_csv(index=False))
    assert "--keep" not in str(raised.value)
    with caplog.at_level("INFO", logger="nnfuse"):
        read(frame.assign(size=np.arange(60) / 7).to_csv(index=False), target="label")
    assert "(free text). To use the text, embed it" in caplog.text


def test_names_and_recurring_sentences_are_not_free_text(one_feature):
    assert "a name" in one_feature([f"Smith{row}, Mr. Owen van Harris" for row in range(40)]).dropped[0].reason
    assert one_feature(["I do not agree with it", "I agree with all of it"] * 20).dropped == ()
