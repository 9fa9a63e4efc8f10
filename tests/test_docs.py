"""The examples in the README and the docs run as they stand, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest

import labkit.backends

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("reports/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def marks(page):
    return [pytest.mark.slow] if re.search(r"torch\.compile\(|from_torch\(", "".join(examples(page))) else []


@pytest.mark.parametrize("page", [pytest.param(x, id=x.stem, marks=marks(x)) for x in PAGES if examples(x)])
def test_examples(page, backend, tmp_path, monkeypatch):
    if backend is not labkit.backends.get_backend():
        pytest.skip("the examples take the default back end")
    chosen = [each for each in examples(page) if backend.name == "cuda" or not each.startswith("# on a GPU")]
    if not chosen:
        pytest.skip("they need a GPU")
    for module in re.findall(r"^import (torch|triton)$", "".join(chosen), re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text("\n".join(chosen))  # Triton reads its source from a file
    runpy.run_path(str(tmp_path / "examples.py"), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"(?<!\\)\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
