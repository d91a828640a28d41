"""The headline figures, as Markdown. The book shows them, and a test holds the README to them.

``python -m diffot_lightning.replication.headlines`` prints them, to paste after recording.
"""

from collections.abc import Iterator

from diffot_lightning.replication import defaults, digits, eeg_report, results, speed
from diffot_lightning.replication.claims import mean_and_sd, per_seed
from diffot_lightning.replication.defaults_protocol import DEFAULT, SOURCE_ONLY
from diffot_lightning.replication.speed_step import JUMBOT, TEXTBOOK

Row = tuple[str, str, str, str]


def markdown() -> str:
    """A table of accuracies, and a sentence on speed."""
    head = [("Target accuracy (%)", "No adaptation", "Ours", "Paper (quoted)"), ("---",) * 4]
    rows = [*head, *_defaults(), *_digits(), *_eeg()]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", _speed()])


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"


def _defaults() -> Iterator[Row]:
    table = defaults.score_table(defaults.recorded())
    seeds = _seeds(int(table.loc["Seeds", DEFAULT]))
    for role, words in (
        ("working", "that guided the default"),
        ("set aside", "set aside from its screening"),
        ("fresh", "first run after its design"),
    ):
        count, means = len(defaults.classification(role)), table.loc[f"Mean accuracy, {role}"]
        title = f"No settings: {count} small tasks {words}, {seeds}"
        yield title, f"{means[SOURCE_ONLY]:.1f}", f"{means[DEFAULT]:.1f}", "–"


def _digits() -> Iterator[Row]:
    runs = results.recorded(digits.study("usps-mnist"))
    alone = per_seed(runs, method="source-only")
    unadapted = f"{mean_and_sd(alone)} ({_seeds(len(alone))})"
    published = digits.TABLE_1A["Diffusion"][list(digits.TASKS).index("usps-mnist")]
    for method, title, quoted in (
        ("default", "No settings: USPS→MNIST", "–"),
        ("diffusion", "The paper's settings: USPS→MNIST", "{:.2f} ± {:.2f}".format(*published)),
        ("euclidean-control", "The same, with the Euclidean cost", "–"),
    ):
        ours = per_seed(runs, method=method)
        yield f"{title}, {_seeds(len(ours))}", unadapted, mean_and_sd(ours), quoted


def _eeg() -> Iterator[Row]:
    table = eeg_report.table_3("cross-subject")["MI2"]
    figures = table.ours["Source only"], *table.loc["Diffusion-OT"]
    unadapted, ours, quoted = (f"{figure:.2f}" for figure in figures)
    yield "The paper's settings: BCI IV 2a across subjects", unadapted, ours, quoted


def _speed() -> str:
    table = speed.target_table(results.recorded(speed.study("step")))
    ratio = table.set_index(["Batch", "Against"])["Times as fast"]
    return (
        f"At batches of 500 and 2,000, one alignment step is {ratio[500, TEXTBOOK]:.1f} and "
        f"{ratio[2000, TEXTBOOK]:.1f} times as fast as the paper's dense\nversion on POT, and "
        f"{ratio[500, JUMBOT]:.1f} and {ratio[2000, JUMBOT]:.1f} times as fast as JUMBOT on POT."
    )


if __name__ == "__main__":
    print(markdown())
