"""The recorded EEG runs as the paper's tables, and as rows of the scorecard."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import ttest_rel

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import Claim, per_seed
from diffot_lightning.replication.protocols.eeg import study_name
from diffot_lightning.replication.protocols.eeg_methods import TITLES
from diffot_lightning.replication.reports import eeg_published as published
from diffot_lightning.replication.reports.tuning import best_runs

_RECONSTRUCTED = (
    "The covariances were reconstructed from published classifiers, not computed from raw EEG."
)
_SIZES = {"mi1": 7, "mi2": 9, "mi2-four-class": 9}
_NEEDS = {
    "mi1": "`eeg/bci4_1/BCICIV_calib_ds1a.mat` to `g`, from BCI Competition IV",
    "mi2": "`eeg/bci4_2a/A01T.mat` to `A09T.mat`, which the command downloads",
    "mi2-four-class": "`eeg/bci4_2a/A01T.mat` to `A09E.mat`, which the command downloads",
}


def recorded_task(task: str, protocol: str) -> str:
    """The task whose runs the book shows: raw MI2 if it was run, or else its reconstruction."""
    lacking = task == "mi2" and results.recorded(study_name(task, protocol)).empty
    return "mi2-reconstructed" if lacking else task


def recorded(task: str, protocol: str, suffix: str = "") -> pd.DataFrame:
    """The recorded runs of a task."""
    return results.recorded(study_name(recorded_task(task, protocol), protocol) + suffix)


def describe(task: str, protocol: str) -> str:
    """Where the recorded runs of a task came from."""
    task = recorded_task(task, protocol)
    caveat = f" {_RECONSTRUCTED}" if task.endswith(("reconstructed", "partial")) else ""
    return results.describe(study_name(task, protocol)) + caveat


def by_subject(
    runs: pd.DataFrame,
    quoted: Mapping[str, Sequence[float]] | None = None,
    subjects: Sequence[int] | None = None,
) -> pd.DataFrame:
    """A row for each method, ours and then any quoted, and a column for each target subject."""
    rows = {}
    if not runs.empty:
        ours = runs.pivot_table("accuracy", "target", "method", sort=False)
        rows = {TITLES[method]: ours[method] for method in ours}
    for title, figures in (quoted or {}).items():
        rows[f"{title} (quoted)"] = pd.Series(figures, subjects or range(1, len(figures) + 1))
    table = pd.DataFrame(rows).T
    return table.assign(Mean=table.mean(axis=1))


def subject_table(task: str, protocol: str) -> pd.DataFrame:
    """Tables 9 to 12, 14 and 15: the methods that the paper lists by subject."""
    runs, quoted = recorded(task, protocol), published.BY_SUBJECT[task, protocol]
    if not runs.empty:
        runs = runs[runs["method"].map(TITLES).isin(["Source only", "OT", "WBT", *quoted])]
    return by_subject(runs, quoted)


def _valid_only(runs: pd.DataFrame) -> pd.DataFrame:
    valid = published.VALID_SUBJECTS
    return runs if runs.empty else runs[runs[["source", "target"]].isin(valid).all(axis=1)]


def table_13(protocol: str) -> pd.DataFrame:
    """The four-class results among the five subjects that the paper calls valid."""
    runs = _valid_only(recorded("mi2-four-class", protocol))
    return by_subject(runs, published.TABLE_13[protocol], published.VALID_SUBJECTS)


def table_3(protocol: str) -> pd.DataFrame:
    """The mean accuracy on both binary data sets, ours beside the paper's."""
    columns = {}
    for task in ("mi1", "mi2"):
        ours = by_subject(recorded(task, protocol))["Mean"]
        columns[task.upper(), "ours"] = ours
        columns[task.upper(), "quoted"] = pd.Series(published.MEANS[task, protocol])
    table = pd.DataFrame(columns)
    return table.reindex(["MEKT-R", "METL", *TITLES.values()]).dropna(how="all")


def margin(runs: pd.DataFrame, method: str, baseline: str) -> str:
    """The gain of one method over another, with its 95% interval over the target subjects."""
    scores = runs.pivot_table("accuracy", "target", "method")
    low, high = ttest_rel(scores[method], scores[baseline]).confidence_interval()
    return f"{(low + high) / 2:+.1f} points (95% interval {low:+.1f} to {high:+.1f})"


def plot_subjects(runs: pd.DataFrame, methods: Sequence[str], title: str) -> Figure:
    """Each target subject's accuracy under a few methods."""
    figure, ax = plt.subplots(figsize=(8, 3.4), layout="constrained")
    table = by_subject(runs[runs["method"].isin(methods)])
    for marker, (name, row) in zip("xos^Dv", table.iterrows(), strict=False):
        ax.plot(row.index.astype(str), row, marker, label=name, fillstyle="none", markersize=8)
    ax.set(title=title, xlabel="target subject", ylabel="accuracy (%)")
    ax.grid(axis="y", alpha=0.3)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def claim(source: str, task: str, protocol: str, *, tuned: bool = False) -> Claim:
    """The diffusion cost against the plain one, as one of the paper's tables has it."""
    pooled = protocol == "leave-one-out"
    method, baseline = ("diffusion-wbt", "wbt") if pooled else ("diffusion-ot", "ot")
    runs, means = recorded(task, protocol), published.MEANS[task, protocol]
    statement = f"EEG, {task.replace('mi', 'MI').replace('-', ' ', 1)}, {protocol}"
    if not runs.empty and runs["target"].nunique() < _SIZES[task]:
        runs = pd.DataFrame()  # a mean over some subjects says nothing of the mean over all
    if source.startswith("Table 13"):
        runs, statement = _valid_only(runs), f"{statement}, five subjects"
        means = {name: fmean(row) for name, row in published.TABLE_13[protocol].items()}
    by = "target"
    if tuned:
        runs = runs if runs.empty else best_runs(recorded(task, protocol, "-tuning"))
        by, statement = "method", f"{statement}, both tuned"

    deviations = [_RECONSTRUCTED] if recorded_task(task, protocol) != task else []
    if pooled:
        deviations.append("The paper leaves the barycenter's start and iterations open.")
    download = "" if task == "mi1" else " -p download True"
    notebook, option = ("multi_source", "") if pooled else ("eeg", f" -p protocol {protocol}")
    return Claim(
        source=source,
        statement=statement,
        command=f"papermill notebooks/{notebook}.ipynb out.ipynb -p profile paper -p task {task}"
        f"{option}{download} -p record True",
        deviations=deviations,
        needs=_NEEDS[task],
        published=means[TITLES[method]],
        ours=per_seed(runs, by=by, method=method),
        baseline=("tuned " if tuned else "") + TITLES[baseline],
        published_baseline=means[TITLES[baseline]],
        ours_baseline=per_seed(runs, by=by, method=baseline),
        unit="run" if tuned else "subject",
    )
