import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, dataset

import bsem_stan as bs
from bsem_stan.data.tables import numeric, select

TABLE = dataset("holzinger_swineford")
NUMBERS = TABLE.drop(columns="school")
CSV = TABLE.to_csv(index=False, lineterminator="\n")
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")
PADDING = "," * 14


@pytest.fixture
def read(tmp_path):
    def read(text, written_as="utf-8", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text.encode(written_as))
        return bs.read_table(path, **options)

    return read


def assert_same(table, expected=TABLE):
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, rtol=1e-12)


TEXTS = {
    "plain": CSV,
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old Mac line ends": CSV.replace("\n", "\r"),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": GERMAN,
    "Excel's separator line": "sep=;\n" + GERMAN,
    "tabs": CSV.replace(",", "\t"),
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "everything quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "blanks after commas": CSV.replace(",", ", "),
    "empty rows": CSV.replace("\n5,", f"\n\n{PADDING}\n5,") + f"{PADDING}\n\n",
    "title": "Holzinger, Swineford, 1939\n\n" + CSV,
    "padded title": f"Scores{PADDING}\nPupils,301{PADDING[1:]}\n{PADDING}\n" + CSV,
    "title over decimal commas": "Werte, roh\n" + GERMAN,
    "note below": CSV + "\nSource: the 1939 monograph\n",
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CSV.splitlines()),
    "R's write.csv": TABLE.set_axis(TABLE.index + 1).to_csv(na_rep="NA"),
    "R's write.table": TABLE.drop(columns="id")
    .assign(id=TABLE["id"])
    .set_axis(TABLE.index + 1)
    .to_csv(sep=" ", index_label=False, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC),
    "aligned": TABLE.to_string(index=False, float_format="{:.10f}".format),
}


@pytest.mark.parametrize("way", TEXTS)
def test_each_way_of_saving_text_gives_the_same_table(read, way):
    assert_same(read(TEXTS[way]))


def titled_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"note": ["Nine tests"]}).to_excel(book, sheet_name="About", index=False)
        TABLE.to_excel(book, sheet_name="Scores", index=False, startrow=2, startcol=1)
        book.sheets["Scores"]["A1"] = "Mental abilities"


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("xlsx", titled_workbook),
        ("sav", lambda path: pyreadstat.write_sav(TABLE, str(path))),
        ("dta", lambda path: TABLE.to_stata(path, write_index=False)),
        ("parquet", TABLE.to_parquet),
    ],
)
def test_binary_formats_give_the_same_table(tmp_path, suffix, write):
    write(path := tmp_path / f"数据 1.{suffix}")
    assert_same(bs.read_table(path))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(bs.DataError, match="damaged"):
        bs.read_table(path)


def test_old_excel_format():
    table = bs.read_table(DATA / "workflow" / "scores.xls")
    assert_same(table, TABLE[["id", "school", "x1", "x2"]].head(8))
    assert table["broken"][1] == "#DIV/0!"


def test_mplus_file_needs_names_and_codes(read):
    text = NUMBERS.fillna(-999).to_string(index=False, header=False, float_format="{:.9f}".format)
    names = "id sex ageyr agemo grade x1 - x9"
    assert_same(read(text + "\n\x1a", names=names, missing=-999), NUMBERS)
    with pytest.raises(bs.DataError, match="names="):
        read(text)
    with pytest.raises(bs.DataError, match=r"'grade' holds -999.*missing=-999"):
        read(text, names=names)
    with pytest.raises(bs.DataError, match="13 names, but its rows have 14"):
        read(text, names=names.removeprefix("id"), missing=-999)


def test_given_names_never_cost_the_first_row(read):
    assert read("1 *\n3 4\n", names="a b", missing="*")["a"].tolist() == [1, 3]
    assert read("a,b\n1,2\n", names="a b")["a"].tolist() == [1]
    with pytest.raises(bs.DataError, match="Row 1 has 2 cells"):
        read("1 2\n" + "1 2 3 4 5\n" * 3, names="y1-y5")
    with pytest.raises(bs.DataError, match="names="):
        read("1,.,3\n4,5,6\n7,8,9\n")


def test_codes_by_column(read):
    table = read("age,score\n99,99\n50,3\n", missing={"score": 99})
    np.testing.assert_array_equal(table, [[99, np.nan], [50, 3]])


def test_spss_declared_missing_values_and_labels(tmp_path):
    path = tmp_path / "survey.sav"
    pyreadstat.write_sav(
        pd.DataFrame({"item": [3.0, 9.0, 1.0, 2.0], "age": [30, 40, -1, -5]}),
        str(path),
        missing_ranges={"item": [9], "age": [{"lo": -9, "hi": -1}]},
        variable_value_labels={"item": {1: "never", 2: "at times", 3: "always", 9: "refused"}},
    )
    np.testing.assert_array_equal(
        bs.read_table(path).T, [[3, np.nan, 1, 2], [30, 40, np.nan, np.nan]]
    )
    item = bs.read_table(path, labels=True)["item"]
    assert item.cat.ordered
    assert list(item.cat.categories) == ["never", "at times", "always"]
    assert item.cat.codes.tolist() == [2, -1, 0, 1]


def test_gbk_needs_its_encoding(read):
    text = "视觉,学校\n1.5,北京\n"
    assert read(text, "gbk", encoding="gbk").to_dict("list") == {"视觉": [1.5], "学校": ["北京"]}
    with pytest.raises(bs.DataError, match=r"cannot be decoded.*encoding='gbk'"):
        read(text, "gbk")


@pytest.mark.parametrize("cell", ["n/a", "None", "#DIV/0!", "<5", "3.5*", "."])
def test_a_stray_cell_is_reported_where_the_user_sees_it(read, cell):
    table = read(f"Title\n\na;b\n1,5;2,5\n\n2,5;{cell}\n3,5;1,25\n")
    with pytest.raises(bs.DataError, match=r"'b'.*row 6 of the file") as caught:
        numeric(select(table, ["a", "b"]), ["a", "b"])
    assert cell in str(caught.value)


def test_workbooks_keep_error_cells_and_ask_which_sheet(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Wave 2")):
        for row in (["a", "b"], [1.234, 1], [2.125, "#DIV/0!"], [3.001, 2]):
            sheet.append(row)
    book.save(path := tmp_path / "waves.xlsx")
    with pytest.raises(bs.DataError, match=r"'Wave 2'.*sheet="):
        bs.read_table(path)
    table = bs.read_table(path, sheet="Wave 2")
    assert table["a"].tolist() == [1.234, 2.125, 3.001]
    assert table["b"][1] == "#DIV/0!"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('a,b\n"1,234.5",1\n"2,000",2\n', {}, [1234.5, 2000]),
        ("a;b\n1.234,5;1\n2.000;2\n", {}, [1234.5, 2000]),
        ("a;b\n1,234;0,5\n2,125;2\n", {}, [1.234, 2.125]),
        ("a;b\n1.234;1\n2.125;2\n", {"decimal": "."}, [1.234, 2.125]),
        ("a;b\n1.234;1\n2.125;2\n", {"decimal": ","}, [1234, 2125]),
        ("a\n1,5\n−2,25\n", {}, [1.5, -2.25]),
        ("a,b\n01,1\n1,2\n", {}, ["01", "1"]),
        ("a,b\n9007199254740993,1\n2,2\n", {}, ["9007199254740993", "2"]),
        ("a,b\nEU,1\nNA,2\n", {"missing": ""}, ["EU", "NA"]),
        ("a,2019,2020\n1,2,3\n4,5,6\n", {}, [1, 4]),
        ("a,b\n1,2\n3,4\nTotal,6\n", {"footer": 1}, [1, 3]),
        ("a,b,c\n1,2,3\n3,4,5\n7\n", {"footer": 1}, [1, 3]),
        ('a,b\n1,"two,\nlines"\n2,x\n', {}, [1, 2]),
    ],
)
def test_values(read, text, options, expected):
    assert read(text, **options)["a"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1.234;1\n2.125;2\n", r"Row 2 of column 'a' holds '1.234'.*decimal="),
        ("a;b\n3,25;1\n4.125;2\n", r"Row 3 of column 'a' holds '4.125'"),
        ('a,b\n"1,234",1\n"2,125",2\n', "decimal="),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "Row 3 has 2 cells"),
        ("a,b,c\n1,2,3\n6,7,8\n4,5\n", "Row 4 has 2 cells"),
        ("a,b\n1,2\n4,5,5\n6,7\n", "Row 3 has 3 cells"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "names"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "Row 3 opens a quote"),
        ("id,a\n1,2\n2,3\nTotal,5\n", "Row 4 starts with 'Total'"),
        ("a,b\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(read, text, message):
    with pytest.raises(bs.DataError, match=message):
        read(text)


def test_duplicate_names_are_reported_when_used(read):
    table = read("a,b,a\n1,2,3\n")
    assert select(table, ["b"])["b"][0] == 2
    with pytest.raises(bs.DataError, match="several columns named 'a'"):
        select(table, ["a"])


def test_missing_and_oversized_files(read, tmp_path):
    with pytest.raises(bs.DataError, match="20,000 columns"):
        read(",".join(["1"] * 20_001), names="a")
    with pytest.raises(bs.DataError, match=r"Did you mean 'data\.csv'"):
        bs.read_table(tmp_path / "dta.csv")


CELLS = st.one_of(st.none(), st.integers(-50, 50), st.floats(-1e6, 1e6), st.sampled_from([1.125]))


@settings(max_examples=120)
@given(
    rows=st.lists(st.tuples(st.integers(0, 50), CELLS, CELLS), min_size=1, max_size=9),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    title=st.sampled_from(["", "My data\n", "\n\n"]),
)
def test_no_saved_table_is_misread(tmp_path_factory, rows, delimiter, mark, title):
    text = io.StringIO()
    cells = [["" if x is None else repr(x).replace(".", mark) for x in row] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([["a", "b", "c"], *cells])
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_text(title + text.getvalue(), newline="")
    try:
        table = bs.read_table(path)
    except bs.DataError as error:
        assert "decimal=" in str(error)
        table = bs.read_table(path, decimal=mark)
    np.testing.assert_array_equal(table.to_numpy(float), np.array(rows, float))


def test_stray_text_does_not_turn_a_predictor_into_a_factor(tmp_path):
    path = tmp_path / "doses.csv"
    doses = ["1", "2", "3", "n/a", *"123" * 4]
    path.write_text("y,dose\n" + "".join(f"{i % 7},{dose}\n" for i, dose in enumerate(doses)))
    for model in (bs.Mixed("y ~ dose"), bs.BROC("y", prevalence="~ dose")):
        with pytest.raises(bs.DataError, match=r"row 5 of the file .*'n/a'.*factor\(dose\)"):
            model.bind(path)
    assert "factor(dose)[T.n/a]" in bs.Mixed("y ~ factor(dose)").bind(path).parameters.index
    path.write_text(path.read_text().replace("n/a", "4+"))
    assert "dose[T.4+]" in bs.Mixed("y ~ dose").bind(path).parameters.index


def test_long_decimals_settle_the_mark_and_hide_no_text(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("a;b;c\n0.12345;1.234;0.12345\n;2.345;inf\n-3;3.456;2\n")
    table = bs.read_table(path)
    np.testing.assert_array_equal(
        table[["a", "b"]].T, [[0.12345, np.nan, -3], [1.234, 2.345, 3.456]]
    )
    assert table["c"].tolist() == ["0.12345", "inf", "2"]


def test_a_qualtrics_export_starts_at_its_first_response(tmp_path):
    path = tmp_path / "survey.csv"
    path.write_text(
        'ResponseId,Q1,site\nResponse ID,"How are you,\nreally?",Where?\n'
        + ",".join(f'"{{""ImportId"":""QID{i}""}}"' for i in range(3))
        + "\nR_1,4,New York\nR_2,2,New\u00a0York\n",
        encoding="utf-8",
    )
    table = bs.read_table(path)
    assert table["Q1"].tolist() == [4, 2]
    assert table["site"].tolist() == ["New York"] * 2
