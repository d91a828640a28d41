"""The picture that opens the scorecard: every claim, beside what we measured."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from diffot_lightning.replication.claims import BaseClaim, Claim, Verdict

#: A colour and a shape for each verdict, so that the picture reads without the colours.
_MARKS = {
    Verdict.REPRODUCED: ("#1b7837", "o"),
    Verdict.WITH_DEVIATIONS: ("#2166ac", "s"),
    Verdict.NOT_REPRODUCED: ("#c0392b", "v"),
    Verdict.NOT_RUN: ("0.55", "_"),
}
_ROW_INCHES, _FONT = 0.26, 8.5


def plot_claims(claims: Sequence[BaseClaim]) -> Figure:
    """A row for each claim: its verdict, its gap from the paper's figure, and its margin."""
    figure, (verdicts, gaps, margins) = plt.subplots(
        ncols=3,
        sharey=True,
        figsize=(9, 1.3 + _ROW_INCHES * len(claims)),
        width_ratios=[1, 8, 8],
        layout="constrained",
    )
    uses = Counter(claim.statement for claim in claims)
    names = [
        claim.statement if uses[claim.statement] == 1 else f"{claim.source}: {claim.statement}"
        for claim in claims
    ]
    verdicts.set_yticks(range(len(claims)), names, size=_FONT)
    verdicts.set(xticks=[], ylim=(len(claims) - 0.5, -0.5), frame_on=False)
    for row, (claim, label) in enumerate(zip(claims, verdicts.get_yticklabels(), strict=True)):
        colour, marker = _MARKS[claim.verdict]
        verdicts.plot(0, row, marker, color=colour)
        if claim.verdict == Verdict.NOT_RUN:
            label.set_color(colour)
        elif isinstance(claim, Claim):
            _draw_figures(claim, row, gaps, margins)

    gaps.set_title("Our accuracy\nless the paper's", size=10)
    margins.set_title("Lead over\nthe baseline", size=10)
    for ax in (gaps, margins):
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.grid(axis="y", alpha=0.25)
        ax.set_xlabel("Points")
    for ax in figure.axes:
        ax.tick_params(axis="y", length=0)
    keys = [_key(verdict, *mark) for verdict, mark in _MARKS.items()]
    keys.append(_key("the paper's lead", "black", "|"))
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure


def _draw_figures(claim: Claim, row: int, gaps: Axes, margins: Axes) -> None:
    colour, marker = _MARKS[claim.verdict]
    gaps.plot(fmean(claim.ours) - claim.published, row, marker, color=colour)
    if claim.published_baseline is not None:
        ours = fmean(claim.ours) - fmean(claim.ours_baseline)
        published = claim.published - claim.published_baseline
        margins.plot([published, ours], [row, row], color=colour, linewidth=1)
        margins.plot(ours, row, marker, color=colour)
        margins.plot(published, row, "k|", markersize=9)


def _key(label: str, colour: str, marker: str) -> Line2D:
    return Line2D([], [], color=colour, marker=marker, linestyle="", label=label)
