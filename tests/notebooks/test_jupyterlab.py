"""The tour in real JupyterLab, in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

sync_api = pytest.importorskip("playwright.sync_api")
pytest.importorskip("jupyterlab")

expect = sync_api.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
PATIENCE = 120  # seconds; only a failure takes this long

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture
def tour_url(jupyter_environment, tmp_path):
    folder, log, token = tmp_path / "notebooks", tmp_path / "server.log", secrets.token_hex()
    folder.mkdir()
    shutil.copy(TOUR, folder)
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={folder}"),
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
        yield f"{json.loads(record.read_text())['url']}lab/tree/{TOUR.name}?token={token}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        # Tall enough for the whole notebook, since JupyterLab draws only the cells in view.
        page = browser.new_page(viewport={"width": 1100, "height": 5000}, reduced_motion="reduce")
        page.set_default_timeout(1000 * PATIENCE)
        yield page
        browser.close()


def test_the_tour_shows_a_plot_that_follows_its_controls(tour_url, page):
    expect.set_options(timeout=1000 * PATIENCE)
    page.goto(tour_url)
    page.get_by_text("Python 3 | Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.get_by_role("menu").get_by_text("Run All Cells", exact=True).click()

    errors = page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")
    page.get_by_text("Speed-up of labkit over by hand").or_(errors).first.wait_for()
    assert errors.all_inner_texts() == []
    assert page.locator(".jp-RenderedImage img").evaluate("image => image.naturalWidth") > 500

    plot = page.locator(".widget-html img")
    expect(plot).to_have_attribute("alt", "Bandwidth against size")
    bandwidth = plot.get_attribute("src")
    page.get_by_label("metric").select_option(label="time")
    expect(plot).to_have_attribute("alt", "Time against size")
    time_of_both_dtypes = plot.get_attribute("src")
    assert time_of_both_dtypes != bandwidth

    page.get_by_label("dtype", exact=True).select_option(label="float32")
    expect(page.locator(".widget-html table")).not_to_contain_text("float16")
    assert plot.get_attribute("src") != time_of_both_dtypes
