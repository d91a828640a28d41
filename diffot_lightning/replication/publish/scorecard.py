"""The scorecard: every chapter's claims, with their verdicts, as Markdown."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import import_module
from statistics import fmean

from diffot_lightning.replication import claims as rule
from diffot_lightning.replication.claims import BaseClaim, Check, Claim, Verdict, mean_and_sd

#: The module and notebook of each chapter that has claims, and its title.
CHAPTERS = {
    "theory": "Theory",
    "two_moons": "Two moons",
    "digits": "Digits",
    "office_home": "Office-Home",
    "visda": "VisDA",
    "eeg": "EEG",
    "multi_source": "Many sources",
    "speed": "Speed",
}


def claims_of(chapter: str) -> list[BaseClaim]:
    """A chapter's rows, from the results recorded now."""
    return import_module(f"diffot_lightning.replication.chapters.{chapter}").claims()


def the_rule() -> str:
    """The rule in words, with the numbers that the code uses."""
    return (
        f"1. **The figure.** Our mean may fall short of the published accuracy by "
        f"{rule.ERROR_SHARE:.0%} of the published error, kept between {rule.LEAST_TOLERANCE:g} and "
        f"{rule.MOST_TOLERANCE:g} points.\n"
        f"2. **The margin.** Our lead over the baseline must be at least {rule.MARGIN_SHARE:.0%} "
        "of the published lead."
    )


def tally(claims: Sequence[BaseClaim]) -> str:
    """How many claims have each verdict."""
    counts = Counter(claim.verdict for claim in claims)
    parts = [f"**{counts[verdict]}** {verdict}" for verdict in Verdict]
    return f"Of {len(claims)} rows: {', '.join(parts)}."


def summary(chapter: str) -> str:
    """One sentence on a chapter's rows, for the top of that chapter."""
    counts = Counter(claim.verdict for claim in claims_of(chapter))
    parts = [f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]]
    return f"This chapter's rows in the [scorecard](scorecard.ipynb): {', '.join(parts)}."


def table(claims: Sequence[BaseClaim]) -> str:
    """A row for each claim. Notes below it give the deviations, and what would fill each gap."""
    notes: list[str] = []

    def note(text: str) -> int:
        if text not in notes:
            notes.append(text)
        return notes.index(text) + 1

    lines = ["| Claim | Paper | Ours | Verdict |", "|---|---|---|---|"]
    for claim in claims:
        verdict = f"**{claim.verdict}**"
        if failures := claim.failures():
            verdict += f": {_text('; '.join(failures))}"
        if claim.verdict == Verdict.NOT_RUN:
            gap = f"Needs {_text(claim.needs or 'a run').rstrip('.')}. Then: `{claim.command}`"
            verdict += f" (note&nbsp;{note(gap)})"
        elif claim.deviations:
            listed = "; ".join(_text(item).rstrip(".") for item in claim.deviations)
            verdict += f" (note&nbsp;{note(f'Deviations: {listed}.')})"
        statement = f"{_text(claim.statement)} ({_text(claim.source)})"
        if isinstance(claim, Check):
            statement += f"<br>*Test: {_text(claim.test)}*"
        elif isinstance(claim, Claim) and claim.baseline not in claim.statement:
            statement += f"<br>*Baseline: {_text(claim.baseline)}*"
        lines.append(f"| {' | '.join([statement, *_figures(claim), verdict])} |")
    listed = "\n".join(f"{number}. {text}" for number, text in enumerate(notes, start=1))
    return "\n".join(["````{div} scorecard", *lines, "````", "", listed])


def _figures(claim: BaseClaim) -> Iterable[str]:
    if isinstance(claim, Check):
        return _text(claim.published), _text(claim.ours) or "–"
    assert isinstance(claim, Claim)
    paper, ours = [f"{claim.published:.2f}"], []
    if claim.published_baseline is not None:
        paper.append(f"margin {claim.published - claim.published_baseline:+.2f}")
    if claim.ours:
        ours.append(mean_and_sd(claim.ours))
        if claim.ours_baseline:
            ours.append(f"margin {fmean(claim.ours) - fmean(claim.ours_baseline):+.2f}")
        ours.append(f"{len(claim.ours)} {claim.unit}{'s' * (len(claim.ours) > 1)}")
    unbroken = ("<br>".join(lines).replace(" ", "&nbsp;") for lines in (paper, ours))
    return [cell or "–" for cell in unbroken]


def _text(words: str) -> str:
    """Escape what Markdown would take for a table's border, a tag, emphasis or math."""
    return "".join(f"\\{letter}" if letter in "\\|<*$[" else letter for letter in words)
