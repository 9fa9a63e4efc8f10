"""The manual's examples run as they stand, and every link leads somewhere.

A block that starts with "file: NAME" in a comment is written to that file. A page's other Python blocks are
one script, and its shell blocks run after that. One that starts with "# on a GPU" runs only there.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import labkit as lk
from labkit.backends.cuda import nvcc

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("reports/*.md"))]
# These install labkit, or need a cluster. tests/batch and .ci/run cover them.
SETUP = ("make ", "pip ", "conda ", "dask ")
OUTPUTS = ("text", "json")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        found = re.match(r"(?:#|//) file: (\S+)", self.text)
        return found and found[1]


def blocks(page):
    found = map(Block._make, re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    return [x for x in found if x.language not in OUTPUTS and not x.text.startswith(SETUP)]


def name_of(page):
    return str(page.relative_to(ROOT))


def with_marks(page):
    is_slow = any(x.language == "sh" or "import torch" in x.text for x in blocks(page))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if is_slow else [])


def skip_without_its_needs(source):
    for module in re.findall(r"^import (torch|triton)$", source, re.MULTILINE):
        pytest.importorskip(module)
    if re.search(r"^papermill |^labkit run ", source, re.MULTILINE):
        pytest.importorskip("papermill")
    if "lk.profile(" in source and not shutil.which("ncu"):
        pytest.skip("it needs Nsight Compute")
    if 'compiler="nvcc"' in source:
        try:
            nvcc.program()
        except lk.BackendError as error:
            pytest.skip(str(error))


@pytest.mark.parametrize("page", [with_marks(page) for page in MANUAL if blocks(page)])
def test_examples(page, backend, shell, tmp_path, monkeypatch):
    if backend is not lk.get_backend():
        pytest.skip("the examples take the default back end")
    chosen = [x for x in blocks(page) if backend.name == "cuda" or not x.text.startswith("# on a GPU")]
    if not chosen:
        pytest.skip("they need a GPU")
    skip_without_its_needs("".join(x.text for x in chosen))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    sources = {"python": [], "sh": [], "ipython": []}
    for block in chosen:
        if block.file:
            Path(block.file).write_text(block.text)
        else:
            sources[block.language].append(block.text)

    Path("examples.py").write_text("\n".join(sources["python"]))  # Triton reads its source from a file
    runpy.run_path(str(tmp_path / "examples.py"), run_name="__main__")
    for cell in sources["ipython"]:
        shell.run_cell(cell).raise_error()
    for commands in sources["sh"]:
        finished = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True)
        assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"(?<!\\)\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_leads_to_every_page():
    readme = MANUAL[0].read_text()
    assert [page for page in map(name_of, MANUAL[1:]) if f"({page})" not in readme] == []
