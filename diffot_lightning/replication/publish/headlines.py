"""The headline figures, as Markdown. The book shows them, and a test holds the README to them.

``python -m diffot_lightning.replication.publish.headlines`` prints them, to paste after recording.
"""

from collections.abc import Iterator

from diffot_lightning.replication import results
from diffot_lightning.replication.chapters import defaults, digits, speed
from diffot_lightning.replication.claims import mean_and_sd, per_seed
from diffot_lightning.replication.protocols.benchmark.ours import DEFAULT
from diffot_lightning.replication.protocols.benchmark.peers import SOURCE_ONLY
from diffot_lightning.replication.protocols.benchmark.tasks import DESIGN, HALVES, SET_ASIDE
from diffot_lightning.replication.reports import eeg as eeg_report

Row = tuple[str, str, str, str]


def markdown() -> str:
    """A table of accuracies, and a sentence on speed."""
    head = [("Target accuracy (%)", "No adaptation", "Ours", "Paper (quoted)"), ("---",) * 4]
    rows = [*head, *_defaults(), *_digits(), *_eeg()]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", _speed()])


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"


def _defaults() -> Iterator[Row]:
    runs = defaults.recorded()
    roles = {SET_ASIDE: "set aside from its design", DESIGN: "that guided its design"}
    for half, words in roles.items():
        table = defaults.summary(runs, half)
        means, seeds = table["Mean score"], _seeds(int(table.Seeds[DEFAULT]))
        best = means.drop(DEFAULT).idxmax()
        title = f"No settings: {len(HALVES[half])} small tasks {words}, {seeds}"
        ours = f"{means[DEFAULT]:.1f} (best peer: {best}, {means[best]:.1f})"
        yield title, f"{means[SOURCE_ONLY]:.1f}", ours, "–"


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
        if len(ours := per_seed(runs, method=method)):
            yield f"{title}, {_seeds(len(ours))}", unadapted, mean_and_sd(ours), quoted


def _eeg() -> Iterator[Row]:
    table = eeg_report.table_3("cross-subject")["MI2"]
    figures = table.ours["Source only"], *table.loc["Diffusion-OT"]
    unadapted, ours, quoted = (f"{figure:.2f}" for figure in figures)
    yield "The paper's settings: BCI IV 2a across subjects", unadapted, ours, quoted


def _speed() -> str:
    table = speed.ratio_table(results.recorded(speed.study("step")))[[500, 2000]]
    default, preset, textbook = ("{:.1f} and {:.1f}".format(*row) for row in table.to_numpy()[:3])
    return (
        f"At batches of 500 and 2,000 on one CPU thread, the default loss is {default} times as "
        f"fast as\nJUMBOT on POT. The paper's loss is {preset} times as fast as that, and "
        f"{textbook} times as fast as\nits own dense version on POT."
    )


if __name__ == "__main__":
    print(markdown())
