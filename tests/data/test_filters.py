"""`filters` keep what pyarrow's keep, in every format."""

import csv
import logging
import random
from datetime import date, datetime

import pyarrow
import pytest
from corpora import data_config, read, write_jsonl
from pyarrow import parquet
from pydantic import ValidationError

from framework.system.errors import UserError

draw = random.Random(0)
ROWS = [
    {
        "text": f"document {index}",
        "score": None if index % 7 == 3 else index // 10,
        "share": round(draw.random(), 2),
        "language": draw.choice(["en", "de", "fr"]),
        "good": draw.random() < 0.5,
    }
    for index in range(60)
]
FILTERS = [
    [("score", ">=", 3)],
    [("score", "!=", 2), ("share", "<", 0.5)],
    [("score", "in", [0, 5]), ("good", "=", True)],
    [("score", "not in", [1, 2])],
    [[("language", "==", "de"), ("score", "<=", 1)], [("language", "not in", ["en", "de"])]],
]


def written(folder, kind):
    path, table = folder / f"rows.{kind}", pyarrow.Table.from_pylist(ROWS)
    if kind == "jsonl":
        write_jsonl(path, [{key: value for key, value in row.items() if value is not None} for row in ROWS])
    elif kind == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([[name.title() for name in ROWS[0]], *(row.values() for row in ROWS)])
    elif kind == "parquet":
        parquet.write_table(table, path, row_group_size=3)
    elif kind == "arrow":
        with pyarrow.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 7)
    elif kind == "lance":
        import lance

        lance.write_dataset(table, path, mode="overwrite")
    else:
        path.mkdir()
        write_jsonl(path / "train.jsonl", ROWS) if kind == "hub" else parquet.write_table(table, path / "train.parquet")
        return {"path": path, "format": "hub"}
    return {"path": path}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "arrow", "lance", "hub", "hub-parquet"])
def test_the_rows_are_those_that_pyarrow_keeps_and_the_log_has_their_share(tmp_path, kind, caplog):
    caplog.set_level(logging.INFO, "framework")
    source = written(tmp_path, kind)
    for filters in FILTERS:
        expected = pyarrow.Table.from_pylist(ROWS).filter(parquet.filters_to_expression(filters))["text"].to_pylist()
        assert read(tmp_path, **source, filters=filters) == expected, filters
        assert f"The filters keep {len(expected) / 60:.1%} of the rows: {len(expected)} of 60" in caplog.text


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_field_within_a_column_is_named_with_a_dot(tmp_path, kind):
    rows = [{"text": row["text"], "metadata": {"score": row["score"]}} for row in ROWS]
    path = tmp_path / f"rows.{kind}"
    write_jsonl(path, rows) if kind == "jsonl" else parquet.write_table(pyarrow.Table.from_pylist(rows), path, 10)
    assert read(tmp_path, path, filters=[["metadata.score", ">", 4]]) == [
        row["text"] for row in ROWS if row["score"] == 5
    ]


def test_dates_and_times_are_compared_with_their_iso_text(tmp_path):
    days = {"day": [date(2020, 1, 1), date(2024, 1, 1)], "time": [datetime(2020, 1, 1), datetime(2024, 1, 1, 9)]}
    parquet.write_table(pyarrow.table({"text": ["old", "new"], **days}), tmp_path / "a.parquet")
    for column in days:
        assert read(tmp_path, tmp_path / "a.parquet", filters=[[column, ">=", "2024-01-01"]]) == ["new"]


@pytest.mark.parametrize("statistics", [True, False])
def test_the_text_of_a_row_group_that_is_filtered_out_is_never_fetched(tmp_path, s3, statistics):
    table = pyarrow.table(
        {"text": [draw.randbytes(50).hex() for _ in range(400)], "score": [at // 100 for at in range(400)]}
    )
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=50, write_statistics=statistics)
    s3.put(f"{s3.url}/a.parquet", (tmp_path / "a.parquet").read_bytes())
    assert read(tmp_path, f"{s3.url}/a.parquet", filters=[["score", "=", 1]]) == table["text"][100:200].to_pylist()
    spans = [
        each.range[6:].split("-") for each in s3.requests if each.method == "GET" and each.path.endswith("parquet")
    ]
    fetched = {byte for first, last in spans for byte in range(int(first), int(last) + 1)}
    groups = parquet.read_metadata(tmp_path / "a.parquet").row_group
    for column in (0, 1) if statistics else (0,):
        assert [at for at in range(8) if groups(at).column(column).data_page_offset in fetched] == [2, 3]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_misspelt_column_or_a_value_of_another_kind_is_named(tmp_path, kind):
    source = written(tmp_path, kind)
    write_jsonl(tmp_path / "rows.jsonl", ROWS * 20)
    with pytest.raises(UserError, match=r"no column 'scroe'.*in the source's filters"):
        read(tmp_path, **source, filters=[["scroe", ">", 1]])
    with pytest.raises(UserError, match=r"(line|row) \d: 'language' is '\w+', which the filters cannot compare with 1"):
        read(tmp_path, **source, filters=[["language", ">", 1]])
    with pytest.raises(UserError, match=r"holds no documents\. Rows that the filters leave out"):
        read(tmp_path, **source, filters=[["score", ">", 9]])


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("condition", [["meta.lnag", "not in", ["en"]], ["meta.lnag", "=", "en"]])
def test_a_field_that_no_row_has_is_refused_but_a_rare_one_is_not(tmp_path, kind, condition):
    rows = [{"text": f"row {at}", "meta": {"lang": "en", "flag": at == 1100 or None}} for at in range(1200)]
    path = tmp_path / f"rows.{kind}"
    write_jsonl(path, rows) if kind == "jsonl" else parquet.write_table(pyarrow.Table.from_pylist(rows), path, 500)
    with pytest.raises(UserError, match=r"no row that was read has 'meta\.lnag'"):
        read(tmp_path, path, filters=[condition])
    assert read(tmp_path, path, filters=[["meta.flag", "=", True]]) == ["row 1100"]


def test_filters_on_a_format_without_columns_are_refused(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(UserError, match="the source's filters has no effect"):
        read(tmp_path, tmp_path / "a.txt", filters=[["score", ">", 1]])
    written(tmp_path, "jsonl")
    with pytest.raises(UserError, match=r"a\.txt has no columns for the source's filters"):
        read(tmp_path, tmp_path / "*.*", filters=[["score", ">", 1]])


@pytest.mark.parametrize(
    "filters",
    ["score > 1", ["score", ">", 1], [["score", "=>", 1]], [["score", "in", 1]], [["score", "=", None]], [[]]],
)
def test_filters_of_another_form_are_refused(tmp_path, filters):
    with pytest.raises(ValidationError, match=r"expected a list of conditions|one of the operators|needs a"):
        data_config(tmp_path, {"path": "a.jsonl", "filters": filters})
