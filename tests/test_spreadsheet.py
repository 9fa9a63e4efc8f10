import pytest

from labkit.spreadsheet import read_sheet, to_cell

HINTS = ("op", "shape", "out_dtype")
WANTED = [{"op": "add", "shape": "4×4"}, {"op": "abs", "shape": "8; 8"}]


def read_table(path, hints):
    return list(read_sheet(path, hints).rows.values())


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        "op,shape\nadd,4×4\nabs,8; 8\n",
        '\ufeffop;shape\r\nadd;4×4\r\nabs;"8; 8"',
        'sep=;\nMy cases, by op;\n;\nOp ; SHAPE;\n\nadd; 4×4;\n;;\nabs; "8; 8";\n',
        "op,shape\radd,4×4\rop,shape\rabs,8; 8\r",
        "op\tshape\r\nadd\t4×4\r\nabs\t8; 8\r\n".encode("utf-16"),
        "op,shape\r\nadd,4×4\r\nabs,8; 8\r\n".encode("cp1252"),
    ],
    ids=["plain", "semicolons", "title and blanks", "pasted together", "unicode text", "windows"],
)
def test_saved_forms_read_alike(saved, content):
    assert read_table(saved(content), HINTS) == WANTED


@pytest.mark.parametrize("text", ["\u22121.5", "µ", "é", "葛"])
def test_utf8_is_never_taken_for_another_encoding(saved, text):
    assert read_table(saved(f"op\n{text}\n"), HINTS) == [{"op": text}]


def test_headers_take_the_hints_spelling_and_rows_keep_their_lines(saved):
    sheet = read_sheet(saved('Title\nOut Dtype,Depth\n"f\n16",3\n\nf32\n'), HINTS)
    assert sheet.rows == {3: {"out_dtype": "f\n16", "Depth": "3"}, 6: {"out_dtype": "f32", "Depth": ""}}


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@x", " =x", "'=x", "'tis"])
def test_cells_are_no_formulas_and_come_back(saved, text):
    assert to_cell(text)[0] == "'"
    assert read_table(saved(f"op\n{to_cell(text)}\n"), HINTS) == [{"op": text}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "no header row.*op, shape"),
        ("op,shape\nadd,(4,4)\n", "line 2: 3 cells under 2 column names"),
        ("op,OP\nadd,abs\n", "two columns are named 'op'"),
        ('op,shape\nadd,"4\nabs,8\n', "quote unclosed"),
        (b"PK\x03\x04\x14\0\0\0", "not a text table"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(saved, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_table(saved(content), HINTS)
