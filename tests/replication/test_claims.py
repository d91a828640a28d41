import math

import pandas as pd
import pytest

from diffot_lightning.replication.claims import Check, Claim, Verdict, mean_and_sd, per_seed

ROW = {"source": "Table 1", "statement": "It works", "command": "make"}


@pytest.mark.parametrize(
    ("ours", "baseline", "deviations", "verdict"),
    [
        ([89.0, 89.4], [87.0], (), Verdict.REPRODUCED),
        ([95.0], [80.0], ("other data",), Verdict.WITH_DEVIATIONS),
        ([88.9], [80.0], (), Verdict.NOT_REPRODUCED),
        ([95.0], [93.1], ("other data",), Verdict.NOT_REPRODUCED),
        ([math.nan], [80.0], (), Verdict.NOT_REPRODUCED),
        ([], [], (), Verdict.NOT_RUN),
        ([95.0], [], (), Verdict.NOT_RUN),
    ],
)
def test_a_verdict_needs_both_the_figure_and_the_margin(ours, baseline, deviations, verdict):
    paper = {"published": 90, "published_baseline": 86}
    claim = Claim(**ROW, **paper, ours=ours, ours_baseline=baseline, deviations=deviations)
    assert claim.verdict == verdict


@pytest.mark.parametrize(("published", "tolerance"), [(99, 0.5), (88, 1.2), (60, 2)])
def test_the_tolerance_follows_the_published_error(published, tolerance):
    assert Claim(**ROW, published=published).tolerance == pytest.approx(tolerance)


@pytest.mark.parametrize(
    ("holds", "verdict"),
    [(True, Verdict.REPRODUCED), (False, Verdict.NOT_REPRODUCED), (None, Verdict.NOT_RUN)],
)
def test_a_check_is_judged_by_its_own_test(holds, verdict):
    assert Check(**ROW, published="ε²", test="slope 2", holds=holds).verdict == verdict


def test_tasks_are_averaged_within_a_seed_before_the_spread_is_taken():
    table = pd.DataFrame(
        {"method": list("aaaab"), "seed": [0, 0, 1, 1, 0], "accuracy": [10, 30, 20, 40, 99]}
    )
    assert mean_and_sd(per_seed(table, method="a")) == "25.00 ± 7.07"
    assert per_seed(pd.DataFrame(), method="a") == []
