"""docs/reference/api.md is what the docstrings give, and describes the whole public interface."""

import inspect
import json
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import labkit as lk

pytest.importorskip("griffe")

from tools import reference

ROOT = Path(__file__).parents[1]
TEXT = reference.PAGE.read_text(encoding="utf-8")
PUBLIC = re.findall(r"\w+ as (\w+)", (ROOT / "labkit" / "__init__.pyi").read_text())
RELEASED_MEMBERS = json.loads((ROOT / "tests" / "fixtures" / "interface.json").read_text())["members"]
ENTRIES = dict(re.findall(r"^####? `([\w.]+)`.*?\n(.*?)(?=^#|\Z)", TEXT, re.MULTILINE | re.DOTALL))
ANCHORS = [
    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
    for title in re.findall(r"^#+ (.*)", TEXT, re.MULTILINE)
]


def described(name, kind):
    items = [x for section in reference.sections(name) if section.kind == kind for x in section.value]
    return [x.name.lstrip("*") for x in items if x.description]


def test_the_page_equals_a_build_without_gpu_libraries():
    program = (
        "import sys; sys.modules.update(torch=None, cupy=None, jax=None, cuda=None)\n"
        "from tools import reference; sys.stdout.buffer.write(reference.page().encode())"
    )
    built = subprocess.run([sys.executable, "-c", program], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    assert built.stdout.decode() == TEXT, "Run `make docs`."


def test_it_has_the_public_names_and_no_others():
    assert sorted(name for name in ENTRIES if "." not in name) == sorted(PUBLIC)


@pytest.mark.parametrize("name", reference.NAMES)
def test_a_name_has_a_description(name):
    assert re.match(r"[\w`]", re.sub(r"```.*?```", "", ENTRIES[name], flags=re.DOTALL).strip())


@pytest.mark.parametrize("name", reference.NAMES)
def test_every_argument_is_described(name):
    value, arguments = attrgetter(name)(lk), described(name, "parameters")
    if inspect.isclass(value) and not arguments:  # users only receive it
        return
    taken = set(inspect.signature(value).parameters) - {"self"}
    assert set(arguments) <= taken <= {*arguments, *described(name, "attributes")}


@pytest.mark.parametrize("path", RELEASED_MEMBERS)
def test_a_released_member_is_described(path):
    owner, member = path.replace("Unfused", "Op").split(".")
    owners = [each.__name__ for each in getattr(lk, owner).__mro__ if each.__name__ in PUBLIC]
    assert any(
        f"{each}.{member}" in ENTRIES
        or member in described(each, "attributes") + described(each, "parameters")
        for each in owners
    )


def test_a_names_anchor_is_its_lower_case():
    assert len(ANCHORS) == len(set(ANCHORS))
    assert {name.lower() for name in PUBLIC} | {"built-in-ops"} <= set(ANCHORS)
    assert "\n### `impl`\n" in TEXT
    assert set(re.findall(r"\]\(#(.*?)\)", TEXT)) <= set(ANCHORS)


def test_no_internal_type_shows():
    assert not re.search(r"labkit\.\w+\.\w|<class '|<factory>| at 0x", TEXT.replace("torch.ops.labkit", ""))


def test_no_table_row_is_wrapped():
    assert [line for line in TEXT.splitlines() if line.startswith("|") != line.endswith("|")] == []
