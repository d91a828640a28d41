"""The paper's claims, and the rule that judges them. The rule was fixed before any run.

Each chapter's module has a function ``claims()`` that returns its rows of the scorecard, with our
figures read from the recorded results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean, stdev

import pandas as pd

#: An accuracy may fall short by this share of the published error, kept within these points.
ERROR_SHARE, LEAST_TOLERANCE, MOST_TOLERANCE = 0.1, 0.5, 2.0
#: Our margin over the baseline must reach this share of the published margin.
MARGIN_SHARE = 0.5


class Verdict(StrEnum):
    """What the runs say about a claim."""

    REPRODUCED = "reproduced"
    WITH_DEVIATIONS = "reproduced with deviations"
    NOT_REPRODUCED = "not reproduced"
    NOT_RUN = "not run"


@dataclass(frozen=True, kw_only=True)
class BaseClaim:
    """What every row of the scorecard has.

    Attributes
    ----------
    source : str
        Where the paper says it, such as ``"Table 1a"``.
    statement : str
        The claim in a few words.
    command : str
        The one command that records its result.
    deviations : sequence of str
        How our data or protocol differ from the paper's.
    needs : str
        What is lacking, for as long as the claim has not been run.
    """

    source: str
    statement: str
    command: str
    deviations: Sequence[str] = ()
    needs: str = ""

    def failures(self) -> list[str] | None:
        """The tests that our result fails, or None if there is no result."""
        raise NotImplementedError

    @property
    def verdict(self) -> Verdict:
        """The verdict, by the rule."""
        failures = self.failures()
        if failures is None:
            return Verdict.NOT_RUN
        if failures:
            return Verdict.NOT_REPRODUCED
        return Verdict.WITH_DEVIATIONS if self.deviations else Verdict.REPRODUCED


@dataclass(frozen=True, kw_only=True)
class Claim(BaseClaim):
    """A published accuracy, and its margin over a baseline. All figures are in percent.

    Attributes
    ----------
    published : float
        The paper's accuracy. Give an error rate e as ``100 * (1 - e)``.
    ours : sequence of float
        Our accuracy, one for each seed. Empty if it has not been run.
    baseline : str
        The method that the paper compares with, if any.
    published_baseline : float, optional
        That method's accuracy in the paper.
    ours_baseline : sequence of float
        That method's accuracy here, at the paper's settings for it.
    unit : str
        What the entries of ``ours`` are repeats over, such as ``"seed"`` or ``"fold"``.
    """

    published: float
    ours: Sequence[float] = ()
    baseline: str = ""
    published_baseline: float | None = None
    ours_baseline: Sequence[float] = ()
    unit: str = "seed"

    @property
    def tolerance(self) -> float:
        """How many points our accuracy may fall short of the published one."""
        return min(max(ERROR_SHARE * (100 - self.published), LEAST_TOLERANCE), MOST_TOLERANCE)

    def failures(self) -> list[str] | None:
        """Test the accuracy, and then the margin."""
        if not self.ours or (self.published_baseline is not None and not self.ours_baseline):
            return None
        failures = []
        shortfall = self.published - fmean(self.ours)
        if not shortfall <= self.tolerance:  # Written so that NaN fails.
            failures.append(f"{shortfall:.2f} points short, where {self.tolerance:.2f} is allowed")
        if self.published_baseline is not None:
            margin = fmean(self.ours) - fmean(self.ours_baseline)
            published = self.published - self.published_baseline
            if not margin >= published - (1 - MARGIN_SHARE) * abs(published):
                failures.append(
                    f"the margin over {self.baseline} is {margin:+.2f}, "
                    f"against {published:+.2f} in the paper"
                )
        return failures


@dataclass(frozen=True, kw_only=True)
class Check(BaseClaim):
    """A claim that is not an accuracy, such as an order of convergence.

    Attributes
    ----------
    published, ours : str
        The paper's statement and our measurement, in a few words each.
    test : str
        The condition that the measurement must meet, such as ``"slope within 0.2 of 2"``.
    holds : bool, optional
        Whether the recorded result meets it. None if it has not been run.
    """

    published: str
    test: str
    ours: str = ""
    holds: bool | None = None

    def failures(self) -> list[str] | None:
        """Apply the claim's own test."""
        if self.holds is None:
            return None
        return [] if self.holds else [f"fails its test ({self.test})"]


def per_seed(
    table: pd.DataFrame, column: str = "accuracy", *, by: str = "seed", **where: object
) -> list[float]:
    """The mean of ``column`` for each seed, over the rows that match ``where``."""
    if table.empty:
        return []
    for name, value in where.items():
        table = table[table[name] == value]
    return table.groupby(by)[column].mean().tolist()


def mean_and_sd(values: Sequence[float], digits: int = 2) -> str:
    """Such as ``"98.87 ± 0.03"``, with the sample standard deviation. One value stands alone."""
    if len(values) == 0:
        return ""
    spread = f" ± {stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"
