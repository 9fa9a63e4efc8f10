"""A run's report: index.html, which needs no other file, and summary.md with plots/*.png."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from labkit.report.excerpts import quoted_in, read_excerpts
from labkit.report.plots import suitable_plots
from labkit.report.render import overview, render
from labkit.report.sections import Section, split
from labkit.report.summary import summary
from labkit.runs.folder import RECORD, REQUEST, Contents, require_no_other_run
from labkit.runs.pages import PAGES, foreign_pages, holds_report
from labkit.runs.redaction import redacted
from labkit.runs.results import Run
from labkit.runs.staging import replace_files


class Picture(NamedTuple):
    path: str
    caption: str
    png: bytes


class Chapter(NamedTuple):
    title: str
    anchor: str
    parts: Sequence[Picture | str]  # text is Markdown
    section: Section | None = None
    notebook: str = ""  # whose cells it quotes


Excerpts = Mapping[str, Sequence[bytes | str]]  # by the notebook's file name


class _Names:
    """Names for files and anchors: plain, and never the same twice."""

    def __init__(self) -> None:
        self._taken = {"failures", "sweeps", "checks", "provenance"}

    def make(self, text: str) -> str:
        name = stem = "-".join(re.findall("[a-z0-9_]+", text.lower()))[:70] or "results"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}-{number}"
        self._taken.add(name)
        return name

    def picture(self, name: str, caption: str, png: bytes) -> Picture:
        return Picture(f"plots/{self.make(name)}.png", caption, png)


def report_into(run: Run, folder: Path, sources: Sequence[Path] = ()) -> Path:
    """For a folder of the user's choice. `sources` are the run's own, which have a batch's notebooks."""
    require_no_other_run(folder, Contents(run.rows, run.meta, run.verdicts))
    quoted = sources if folder.resolve() in sources else [folder, *sources]
    files = _files(run, {name: x for each in quoted for name, x in _excerpts_in(each).items()})
    at_risk = foreign_pages(folder)
    if not (holds_report(folder) or (folder / REQUEST).exists()):
        pictures = {folder / name: png for name, png in files.items() if isinstance(png, bytes)}
        for path, png in pictures.items():
            if path.exists() and not png.startswith(path.read_bytes()):
                at_risk.append(path)
    if at_risk:
        raise FileExistsError(
            f"{at_risk[0]} is not a labkit report's, and would be lost. Choose another folder."
        )
    replace_files(folder, files)
    return folder / "index.html"


def write_report(run: Run, folder: str | Path, notebooks: Sequence[Path] = ()) -> Path:
    """Write the report, with the executed notebooks' cells that are tagged "report". Returns index.html."""
    replace_files(Path(folder), _files(run, _excerpts_of(notebooks)))
    return Path(folder, "index.html")


def _files(run: Run, excerpts: Excerpts) -> dict[str, str | bytes]:
    run = Run(*Contents(run.rows, run.meta, run.verdicts).redacted())
    chapters = _chapters(run, excerpts)
    sections = [chapter.section for chapter in chapters if chapter.section]
    context = overview(run) | summary(sections) | {"run": run, "chapters": chapters}
    # The pages go first, since it is they that show the plots to be a report's.
    return {name: render(name, **context) for name in PAGES} | _pictures(chapters)


def _excerpts_of(notebooks: Sequence[Path]) -> Excerpts:
    return {path.name: read_excerpts(path) for path in map(Path, notebooks)}


def _excerpts_in(source: Path) -> Excerpts:
    if (source / REQUEST).exists():
        return _excerpts_of(sorted(source.glob("*.ipynb")))
    page = source / "summary.md"
    return quoted_in(page) if page.exists() and (source / RECORD).exists() else {}


def _chapters(run: Run, excerpts: Excerpts) -> list[Chapter]:
    names = _Names()
    chapters = [_measured(section, names) for section in split(run.rows)]
    drawn = set(_pictures(chapters).values())
    for name, parts in excerpts.items():
        path = Path(name)
        # A plot that the report has drawn from the same rows is not shown twice.
        if new := [part for part in parts if part not in drawn]:
            own = (
                i for i, each in enumerate(chapters) if each.section and each.section.notebook == path.stem
            )
            chapters.insert(max(own, default=len(chapters)) + 1, _quoted(path, new, names))
    return chapters


def _pictures(chapters: list[Chapter]) -> dict[str, bytes]:
    return {part.path: part.png for each in chapters for part in each.parts if isinstance(part, Picture)}


def _measured(section: Section, names: _Names) -> Chapter:
    anchor = names.make(section.title)
    pictures = [
        names.picture(f"{anchor} {plot.kind}", f"{plot.title}, {section.device}", plot.png)
        for plot in suitable_plots(section)
    ]
    return Chapter(section.title, anchor, pictures, section)


def _quoted(notebook: Path, excerpts: Sequence[bytes | str], names: _Names) -> Chapter:
    picture = partial(names.picture, f"{notebook.stem} figure", f"A plot from {notebook.name}")
    parts = [picture(part) if isinstance(part, bytes) else redacted(part) for part in excerpts]
    anchor = names.make(f"from {notebook.stem}")
    return Chapter(f"From {notebook.name}", anchor, parts, notebook=notebook.name)
