from bs4 import BeautifulSoup
from matplotlib import pyplot

from tests.made_up_runs import row, run_of


def test_a_run_shows_its_table_and_each_plot_once():
    figures_before = pyplot.get_fignums()
    page = BeautifulSoup(run_of(row("<b>x"), row("cupy"))._repr_html_(), "html.parser")
    assert len(page.select("tbody tr")) == 2
    assert page.find("td", string="<b>x")
    assert [image["alt"].split()[0] for image in page.select("img")] == ["Percent", "Speed-up", "Largest"]
    assert pyplot.get_fignums() == figures_before  # a notebook shows whatever pyplot holds
