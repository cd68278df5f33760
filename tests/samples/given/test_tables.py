"""CSV and JSON files, as people save them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxfit.errors import InputError
from onnxfit.options import Options
from onnxfit.samples.given.tables import read_table
from onnxfit.samples.inputs import read_inputs
from tests.samples.trial import trial
from tests.support import parse

MODEL = "(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"
COLUMNS = (
    """(float[N,1] age, int64[N] rooms, string[N,1] city) => (float[N,1] y) { y = Neg(age) }"""
)
ROWS = [[1.5, -2, 3000], [0.25, 5, 6]]
FORMS = {
    "plain.csv": "1.5,-2,3000\n0.25,5,6\n",
    "header.csv": "a,b,c\r\n1.5,-2,3000\r\n0.25,5,6",
    "german.csv": "a;b;c\n1,5;-2;3000\n0,25;5;6\n",
    "quoted.csv": '"a","b","c"\n"1,5","-2","3000"\n"0,25","5","6"\n',
    "tabs.tsv": "1.5\t-2\t3E+03\t\n.25\t5\t6\t\n",
    "titled.csv": "Measurements,,\n,,\na, b, c\n1.5, \u22122, 3000\n,,\n0.25, 5, 6\n\n",
    "grouped.csv": 'id,a,b,c\n1,1.5,-2,"3,000"\n2,0.25,5,6\nTotal,1.75,3,"3,006"\n',
    "points.csv": "1,5;-2;3.000\n0,25;5;6,0\n",
    "excel.csv": "sep=|\na|b|c\n1.5|-2|3000\n0.25|5|6\n",
    "pandas.csv": ",0,1,2\n0,1.5,-2,3000\n1,0.25,5,6\n",
    "labelled.csv": "ID,a,b,c,Label\n7,1.5,-2,3000,1\n8,0.25,5,6,0\n",
    "iris.csv": "1.5,-2,3000,setosa\n0.25,5,6,virginica\n",
    "savetxt.txt": "# a b c\n1.5e+00 -2.0e+00 3.0e+03\n2.5e-01 5.0e+00 6.0e+00\n",
    "nested.json": json.dumps(ROWS),
    "named.json": json.dumps({"x": ROWS, "label": [0, 1]}),
    "served.json": json.dumps({"instances": ROWS}),
    "records.json": json.dumps([dict(zip("abc", row, strict=True)) for row in ROWS]),
    "rows.jsonl": "".join(f"{row}\n" for row in ROWS),
}


def read(tmp_path, name, content, model=MODEL, encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return trial(model, data=tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name, encoding, tmp_path):
    (values,) = read(tmp_path, name, FORMS[name], encoding=encoding).values("x")
    assert values.tolist() == ROWS


def test_a_legacy_encoding_matters_only_where_its_text_is_used(tmp_path):
    assert read(tmp_path, "a.csv", "Größe;b;c\n1;2;3", encoding="cp1252").shapes("x") == [(1, 3)]
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, "a.csv", "age,rooms,city\n1,2,Köln", COLUMNS, "cp1252")


def test_a_header_names_the_inputs(tmp_path):
    content = 'City,price,Rooms,age\n"Köln, Süd",1,9007199254740993,\nBonn,2,3,4.5\n'
    (sample,) = read(tmp_path, "a.csv", content, COLUMNS).samples
    feed = sample.steps()[0]
    assert feed["city"].tolist() == [["Köln, Süd"], ["Bonn"]]
    assert feed["rooms"].tolist() == [9007199254740993, 3]
    np.testing.assert_array_equal(feed["age"], [[np.nan], [4.5]])


def test_rows_take_the_inputs_shape(tmp_path):
    model = "(float[1,1,2,2] x) => (float[1,1,2,2] y) { y = Neg(x) }"
    values = read(tmp_path, "a.csv", "label,0,1,2,3\n9,1,2,3,4\n9,5,6,7,8\n", model).values("x")
    assert [each.tolist() for each in values] == [[[[[1, 2], [3, 4]]]], [[[[5, 6], [7, 8]]]]]


def test_a_list_of_objects_is_a_list_of_samples(tmp_path):
    content = json.dumps([{"x": ROWS}, {"x": ROWS[:1]}])
    assert read(tmp_path, "a.json", content).shapes("x") == [(2, 3), (1, 3)]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "1,2,3\n4,5\n6,7,8\n", "line 2 has 2 of the usual 3"),
        ("a.csv", "1,2\n3,4,5\n6,7,8\n", "line 1 has 2 of the usual 3"),
        ("a.csv", "a,b,c\n1,2,3\n4,x,6\n", "line 3 has 'x' where a number"),
        ("a.csv", "1;2;3,000\n4;5;6\n", "line 1 has '3,000'"),
        ("a.csv", "1,2,3,4\n", "4 columns of features.*id or label"),
        ("a.csv", "a,b,c\n", "line 1 has 'a'"),
        ("a.csv", "\n \n", "no rows"),
        ("a.json", '{"x": [1,\n2,]}', "line 2 is not JSON"),
        ("a.jsonl", "[1,2,3]\n\n[1,\n", "line 3 is not JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "empty list"),
        ("a.json", '["a word"]', "the model takes none"),
    ],
    ids=range(12),
)
def test_what_is_wrong_or_ambiguous_is_named(name, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


PORTS = read_inputs(parse(MODEL), Options(), {})


@given(
    st.lists(st.tuples(*[st.floats(allow_nan=False)] * 3), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", "|", " ", ", "]),
    st.booleans(),
)
def test_any_numbers_come_back_exactly(rows, separator, has_header):
    lines = [["a", "b", "c"]] * has_header + [list(map(repr, row)) for row in rows]
    table = read_table("\n".join(map(separator.join, lines)), PORTS)
    np.testing.assert_array_equal(table.arrays(PORTS)["x"], rows)
