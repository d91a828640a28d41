import re
import shlex
from pathlib import Path

import papermill
import pytest
from markdown_it import MarkdownIt

from diffot_lightning.replication.claims import Check, Claim, Verdict
from diffot_lightning.replication.publish import overview, scorecard

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("chapter", scorecard.CHAPTERS)
def test_every_row_has_a_verdict_or_says_what_it_lacks(chapter):
    claims = scorecard.claims_of(chapter)
    assert claims
    for claim in claims:
        if claim.verdict == Verdict.NOT_RUN:
            assert re.search(r"`\S*/\S*`", claim.needs), "it must name a path in the data folder"
        words = shlex.split(claim.command)
        notebook = next(word for word in words if word.startswith("notebooks/"))
        given = {words[index + 1] for index, word in enumerate(words) if word == "-p"}
        assert "record" in given
        assert given <= set(papermill.inspect_notebook(str(ROOT / notebook)))


def test_the_table_gives_margins_reasons_and_commands():
    shared = {"source": "Table 1", "command": "papermill it"}
    claims = [
        Claim(
            **shared,
            statement="A beats B",
            published=90,
            ours=[90, 92],
            baseline="B",
            published_baseline=86,
            ours_baseline=[90.5],
            deviations=["fewer epochs"],
        ),
        Check(**shared, statement="|x| < 1", published="yes", test="it is", needs="the data"),
    ]
    text = scorecard.table(claims).replace("&nbsp;", " ")
    html = MarkdownIt("gfm-like", {"linkify": False}).render(re.sub("````.*", "", text))
    cells = re.findall("<td>(.*?)</td>", html)
    assert cells[1:3] == ["90.00<br>margin +4.00", "91.00 ± 1.41<br>margin +0.50<br>2 seeds"]
    assert "not reproduced</strong>: the margin over B is +0.50" in cells[3]
    assert cells[4] == "|x| &lt; 1 (Table 1)<br><em>Test: it is</em>"
    assert "Needs the data. Then: <code>papermill it</code>" in html
    assert "**1** not reproduced, **1** not run" in scorecard.tally(claims)


def test_the_picture_places_our_figure_and_both_margins():
    shared = {"source": "", "command": "", "published": 90, "published_baseline": 86}
    run = Claim(**shared, statement="run", ours=[88, 89], ours_baseline=[87])
    verdicts, gaps, margins = overview.plot_claims([Claim(**shared, statement="not"), run]).axes
    assert [label.get_text() for label in verdicts.get_yticklabels()] == ["not", "run"]
    assert gaps.lines[0].get_xydata().tolist() == [[-1.5, 1]]
    assert margins.lines[0].get_xydata().tolist() == [[4, 1], [1.5, 1]]
