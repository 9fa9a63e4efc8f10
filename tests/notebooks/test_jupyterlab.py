"""Notebooks in real JupyterLab, in a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

import labkit as lk
from tests.made_up_runs import row, run_of, size_sweep, verdict

sync_api = pytest.importorskip("playwright.sync_api")
pytest.importorskip("jupyterlab")

expect = sync_api.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds; only a failure takes this long

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")]


@pytest.fixture
def lab(jupyter_environment, tmp_path):
    """Its folder of notebooks, and the address of one of them."""
    folder, log, token = tmp_path / "notebooks", tmp_path / "server.log", secrets.token_hex()
    folder.mkdir()
    (folder / "reports").symlink_to(ROOT / "reports")
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={folder}"),
        f"--LabApp.app_settings_dir={ROOT / '.jupyter'}",
        # These three would reach for the internet.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env=os.environ | jupyter_environment | {"JUPYTER_TOKEN": token},
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + PATIENCE
        while "is running at" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        record = next(Path(jupyter_environment["JUPYTER_RUNTIME_DIR"]).glob("jpserver-*.json"))
        url = json.loads(record.read_text())["url"]
        yield folder, lambda name: f"{url}lab/tree/{name}?token={token}&reset"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        # Tall enough for the whole notebook, since JupyterLab draws only the cells in view.
        page = browser.new_page(viewport={"width": 1366, "height": 5000}, reduced_motion="reduce")
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        yield page
        browser.close()


def menu(page, title, item):
    page.get_by_role("menuitem", name=title, exact=True).click()
    page.get_by_role("menu").get_by_text(item, exact=True).click()


def run_all(page, url):
    page.goto(url)
    page.get_by_text("Python 3 | Idle").wait_for()
    menu(page, "Run", "Run All Cells")


def reopen(page, lab, name):
    """Saves it, and opens a copy, which has no kernel of its own."""
    folder, url = lab
    menu(page, "File", "Save Notebook")
    page.get_by_text("Saving completed").wait_for()
    shutil.copy(folder / name, folder / "next day.ipynb")
    page.goto(url("next day.ipynb"))
    page.get_by_text("Python 3 | Idle").wait_for()


def tracebacks(page):
    return page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")


def write_notebook(path, *sources):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path)


def test_the_templates_replay_line_pastes_and_the_saved_notebook_reopens(lab, page):
    folder, url = lab
    template = nbformat.read(ROOT / "notebooks" / "your_kernel.ipynb", 4)
    sources = [cell.source for cell in template.cells if cell.cell_type == "code"][:4]
    sources[2] = sources[2].replace("items[k] < T(0) ? T(0) : items[k]", "items[k] > T(0) ? items[k] : T(0)")
    # It is slow, so that a progress bar shows.
    slow = (
        "import time\nlk.sweep(lk.abs, lambda x: time.sleep(0.1) or abs(x), shapes='8, 9, 10', rounds=2).ok"
    )
    write_notebook(folder / "mine.ipynb", *sources[:3], slow, sources[3], "")
    run_all(page, url("mine.ipynb"))
    page.get_by_text("case/s").or_(page.get_by_text("s/case")).first.wait_for()
    replay = re.search("replay: (.*)", tracebacks(page).inner_text())[1]
    assert replay.startswith("lk.check(relu, impls['after'], ")

    page.locator(".jp-CodeCell .cm-content").last.click()
    page.keyboard.insert_text(replay)
    page.keyboard.press("Control+Enter")
    verdict = page.locator(".jp-RenderedHTML", has_text="FAILED: launch as relu")
    verdict.wait_for()
    assert tracebacks(page).count() == 1

    reopen(page, lab, "mine.ipynb")
    verdict.wait_for()
    assert "widget-view" not in (folder / "mine.ipynb").read_text()
    assert not re.search("widget|case/s|s/case", page.locator(".jp-Notebook").inner_text())


def test_the_explorer_finds_a_known_loss_at_laptop_width(lab, page):
    folder, url = lab
    cases = lk.load(ROOT / "reports").df.query("suite == 'scoreboard'")
    times = cases.pivot(index="name", columns="impl", values="time_us")
    lost = (times.labkit / times.jax).idxmax()
    write_notebook(folder / "explore.ipynb", "import labkit as lk\n\nlk.load('reports').explore()")
    run_all(page, url("explore.ipynb"))

    page.get_by_label("sweep").select_option(label="scoreboard")
    baseline = page.get_by_label("baseline")
    jax = baseline.locator("option", has_text="jax")  # its label names any precision that it needed
    expect(jax).to_have_count(1)
    baseline.select_option(label=jax.inner_text())
    expect(page.locator(".lk-explorer strong").first).to_contain_text("of 35 cases to jax")
    expect(page.locator(".lk-losses tbody")).to_contain_text(lost)
    page.get_by_label("metric").select_option(label="speed-up")
    expect(page.locator(".lk-explorer img")).to_have_attribute(
        "alt", re.compile("Speed-up of labkit over jax")
    )
    overflow = "each => each.scrollWidth - each.clientWidth"
    for part in (".jp-OutputArea-output", ".lk-losses .lk-table", ".lk-layouts .lk-table"):
        assert page.locator(part).evaluate(overflow) <= 0

    reopen(page, lab, "explore.ipynb")
    expect(page.locator(".lk-losses tbody")).to_contain_text(lost)


def test_the_report_fits_a_phone(page, tmp_path):
    cause = "wrote outside its output, at byte 4096 of an array of 4096 bytes " * 3
    run = run_of(
        *size_sweep(), row("a_long_name" * 6, status="wrong", detail=cause), verdicts=[verdict(False)]
    )
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(run.report(tmp_path).as_uri())
    parts = page.locator("body *:not(.plot img)")  # a plot scrolls within its frame
    assert max(parts.evaluate_all("all => all.map(x => x.getBoundingClientRect().right)")) <= 390
    expect(page.get_by_text(cause.strip()).first).to_be_visible()
