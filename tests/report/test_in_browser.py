"""The report's page, in a real browser."""

import re
import shutil
from pathlib import Path

import pytest

import labkit as lk
from tests.made_up_runs import run_of, size_sweep

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]

PUBLISHED = Path(__file__).parents[2] / "reports"
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def opened():
    with sync_api.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)

        def open_page(path, viewport):
            page = browser.new_page(offline=True, viewport=viewport)
            page.goto(path.as_uri())
            return page

        yield open_page


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return lk.load(PUBLISHED).report(tmp_path_factory.mktemp("published"))


def test_the_published_run_keeps_all_its_chapters(published):
    def chapters(folder):
        return set(re.findall("^## .*", (folder / "summary.md").read_text(encoding="utf-8"), re.MULTILINE))

    assert chapters(published.parent) >= chapters(PUBLISHED)


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_tables_sort_by_number(opened, viewport, tmp_path):
    page = opened(run_of(*size_sweep()).report(tmp_path), viewport)
    page.get_by_text("All rows (6)").click()
    table = page.locator("details details", has_text="All rows (6)")
    heading = table.locator("th", has_text="Time")
    cells = table.locator(f"td:nth-child({heading.evaluate('cell => cell.cellIndex') + 1})")
    ascending = ["0.100", "0.200", "10.0", "20.0", "1,000", "2,000"]
    heading.click()
    assert cells.all_inner_texts() == ascending
    heading.click()
    assert cells.all_inner_texts() == ascending[::-1]


def test_the_first_screen_has_the_outcome_the_losses_and_what_ran(opened, published):
    page = opened(published, LAPTOP)
    for part in (".outcome", ".score", "#sweeps tbody tr:nth-child(8)"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] < LAPTOP["height"]
    assert page.evaluate("document.body.scrollHeight") < 5 * LAPTOP["height"]


def test_a_sweeps_line_opens_its_chapter_even_when_sorted(opened, published):
    page = opened(published, LAPTOP)
    page.locator("#sweeps th", has_text="Cases").click()
    page.get_by_role("link", name="scoreboard: reductions").click()
    (heading,) = page.locator("section > details[open] h2").all_inner_texts()
    assert heading.startswith("scoreboard: reductions")


def test_on_a_phone_plots_stay_readable_and_the_page_stays_on_the_screen(opened, published):
    page = opened(published, PHONE)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator("img").first.bounding_box()["width"] >= 800
