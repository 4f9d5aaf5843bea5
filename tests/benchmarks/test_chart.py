import re

from benchmarks.chart import HEADLINES, svg
from tests.support.outside import ROOT


def test_the_chart_shows_the_figures_of_the_manual():
    assert (ROOT / "docs/headlines.svg").read_text() == svg() + "\n"
    for headline in HEADLINES:
        speed = (ROOT / f"docs/{headline.page}.md").read_text()
        assert re.search(rf"(?<![\d.]){re.escape(headline.ratio)}(?!\d)", speed), headline
