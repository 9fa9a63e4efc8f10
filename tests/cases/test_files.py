import pytest

from labkit import limits
from labkit.batch.parameter_files import read_parameters
from labkit.bench.case_tables import read_case_table

PARAMETERS = {"ops": ["add", "less"], "shapes": "64×64", "seed": 3}
YAML = "ops: [add, less]\nshapes: 64×64\nseed: 3\n"
JSON = '{\n\t"ops": ["add", "less"],\n\t"shapes": "64×64",\n\t"seed": 3\n}\n'
CASES = [
    {"op": "add", "shape": "8x16; 16", "dtype": "f16"},
    {"op": "one_hot", "shape": "100", "dtype": "i64", "depth": 10},
]


@pytest.fixture
def saved(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("p.yaml", YAML), ("p.json", JSON)])
def test_parameters_as_windows_saves_them(saved, name, text, encoding):
    assert read_parameters(saved(name, text.replace("\n", "\r\n"), encoding)) == PARAMETERS


def test_a_legacy_encoding_is_refused_with_its_line(saved):
    with pytest.raises(ValueError, match=r"line 2.*Save the file as UTF-8"):
        read_parameters(saved("p.yaml", YAML, "cp1252"))


def test_yaml_does_not_turn_shapes_into_other_numbers(saved):
    path = saved("p.yaml", "a: 0x64\nb: 010\nc: 1:30\nd: 1_000\ne: &e [1]\nf: *e\n")
    assert read_parameters(path) == {"a": "0x64", "b": "010", "c": "1:30", "d": 1000, "e": [1], "f": [1]}


def alias_bomb(item):
    levels = [f"l{n}: &l{n} {item.format(', '.join([f'*l{n - 1}'] * 9))}" for n in range(1, 30)]
    return "\n".join(["l0: &l0 {a: 1}", *levels])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.yaml", "", "holds no parameters"),
        ("p.yaml", "shapes=64x64", "holds no parameters"),
        ("p.yaml", "seed: 1\nseed: 2", "'seed' is given twice"),
        ("p.json", '{"seed": 1, "seed": 2}', "'seed' is given twice"),
        ("p.json", '{"seed": 1,\n"ops": ["add"', "line 2"),
        ("p.yaml", "seed: 1\nops: [add", "line 2"),
        ("p.yaml", "seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        pytest.param("p.yaml", alias_bomb("[{}]"), "once aliases are expanded", id="aliases"),
        pytest.param("p.yaml", alias_bomb("{{<<: [{}]}}"), "once aliases are expanded", id="merges"),
        ("p.yaml", "a: &a [*a]", "nested too deeply"),
        pytest.param("p.json", "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("p.yaml", "#" * (limits.FILE_BYTES + 1), "Too many bytes", id="large"),
    ],
)
def test_a_bad_parameter_file_is_refused_by_name(saved, name, text, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        read_parameters(saved(name, text))
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "op,shape,dtype,depth\nadd,8x16; 16,f16,\none_hot,100,i64,10\n",
        '\ufeffMine;;;\r\n\r\nOp;Shapes;DType;Depth\r\nadd;"8x16; 16";f16;\r\n;;;\r\none_hot;100;i64;10\r\n',
    ],
)
def test_a_table_of_cases(saved, text):
    assert read_case_table(saved("cases.csv", text)) == CASES


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("add;4x;f16;", "line 3.*not a size"),
        ("add;4;f17;", "line 3.*f17"),
        ("add;1.68E+07;f16;", "line 3.*has rounded"),
        ("masked_fill;4;f16;1,5", "line 3.*locales"),
        ("masked_fill;4;f16;#DIV/0!", "line 3.*Write a number"),
        ("Total;;;12", "line 3.*has no shape"),
        ("masked_fill;4;f16;1.000", "line 3.*locales"),
    ],
)
def test_a_bad_case_names_its_line(saved, row, cause):
    with pytest.raises(ValueError, match=cause):
        read_case_table(saved("cases.csv", f"op;shape;dtype;value\nadd;4;f16;\n{row}\n"))


def test_a_table_as_people_keep_it(saved):
    text = "op,shape,layout,depth,on_value,Notes\none_hot,8,Dense,10.0,2.0,slow on an A100\n"
    (case,) = read_case_table(saved("cases.csv", text))
    assert repr(case) == repr(
        {"op": "one_hot", "shape": "8", "layout": "dense", "depth": 10.0, "on_value": 2.0}
    )


def test_too_many_cases_are_refused(saved):
    with pytest.raises(ValueError, match="Too many cases"):
        read_case_table(saved("cases.csv", "op,shape\n" + "add,4\n" * (limits.CASES + 1)))
