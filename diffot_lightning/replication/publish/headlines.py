"""The README's figures, written from ``results/``. A test holds the README to them.

After recording, run ``python -m diffot_lightning.replication.publish.headlines README.md``.
"""

import re
import sys
import textwrap
from pathlib import Path

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.chapters import defaults, digits, speed
from diffot_lightning.replication.claims import mean_and_sd, per_seed
from diffot_lightning.replication.protocols import speed_step
from diffot_lightning.replication.protocols.benchmark.ours import DEFAULT
from diffot_lightning.replication.protocols.benchmark.peers import SOURCE_ONLY

#: The best-known task of each of the best-known data sets, picked by name and not by score.
KNOWN_TASKS = {
    "digits: usps→mnist": "Digits, USPS→MNIST at 16 px",
    "office: amazon→webcam": "Office-31, Amazon→webcam, frozen ResNet-50",
    "words: books→kitchen": "Amazon reviews, books→kitchen, as words",
    "pacs: photo→sketch": "PACS, photo→sketch, frozen ResNet-18",
    "faces: PIE05→PIE07": "CMU-PIE faces (a JPEG copy), pose 05→07",
}
_BATCH_SIZES = (64, 500)
_LINE = 105  # characters, as in the rest of the README
_BLOCK = re.compile(r"(?<=<!-- headlines -->\n).*(?=<!-- /headlines -->)", re.DOTALL)


def markdown() -> str:
    """Accuracies with no settings, the paper's own figure, and the cost of a step."""
    scores = _scores()
    paragraphs = (_harm(scores), _paper(), _cost())
    wrapped = (textwrap.fill(text, _LINE, break_on_hyphens=False) for text in paragraphs)
    return "\n\n".join([_table(scores), *wrapped])


def refreshed(readme: str) -> str:
    """The README's text, with today's figures between its two marks."""
    text, found = _BLOCK.subn(lambda _: f"{markdown()}\n", readme)
    if not found:
        raise ValueError("Mark the figures' place with <!-- headlines --> and <!-- /headlines -->.")
    return text


def _scores() -> pd.DataFrame:
    """Each task's score by method, over the seeds that all the methods have run."""
    runs = defaults.recorded()
    # Earlier forms of our default are no peers.
    runs = runs[(runs.method == DEFAULT) | ~runs.method.str.startswith(DEFAULT)]
    groups = runs.pivot_table("score", ["task", "seed"], "method").dropna().groupby("task")
    table = groups.mean()
    table.attrs["seeds"] = int(groups.size().max())
    return table


def _table(scores: pd.DataFrame) -> str:
    lines = ["| Target accuracy (%) | No adaptation | Ours, no settings | Best peer |"]
    lines.append("|---|---|---|---|")
    for task, title in KNOWN_TASKS.items():
        row = scores.loc[task]
        peer = row.drop([DEFAULT, SOURCE_ONLY]).idxmax()
        lines.append(
            f"| {title} | {row[SOURCE_ONLY]:.1f} | {row[DEFAULT]:.1f} | {row[peer]:.1f} ({peer}) |"
        )
    return "\n".join(lines)


def _harm(scores: pd.DataFrame) -> str:
    gains = scores.drop(columns=SOURCE_ONLY).sub(scores[SOURCE_ONLY], axis=0)
    ours, means = gains.pop(DEFAULT), gains.mean()
    return (
        f"These are small networks on a CPU, scored at their last step, with up to "
        f"{_seeds(scores.attrs['seeds'])}. Target labels of these data guided our design. The "
        f"peers ({', '.join(gains)}) each have one untuned setting. Over all {len(ours)} tasks of "
        f"our benchmark, ours gains {ours.mean():.1f} points and the best single peer, "
        f"{means.idxmax()}, {means.max():.1f}. Ours loses more than {defaults.HARM} points on "
        f"{(ours < -defaults.HARM).sum()} of them, and {-ours.min():.0f} on the worst."
    )


def _paper() -> str:
    task = "usps-mnist"
    runs, settings = (
        read(digits.study(task)) for read in (results.recorded, results.recorded_settings)
    )
    ours, plain = (per_seed(runs, method=name) for name in ("diffusion", "euclidean-control"))
    quoted = "{:.2f} ± {:.2f}".format(*digits.TABLE_1A["Diffusion"][list(digits.TASKS).index(task)])
    network = "its network" if "large" in settings["network"] else "a smaller network than its own"
    return (
        f"**The paper's settings**, on all of USPS→MNIST with {network}, reach {mean_and_sd(ours)} "
        f"over {_seeds(len(ours))}; the paper reports {quoted}. With the plain Euclidean cost in "
        f"place of the diffusion cost, they reach {mean_and_sd(plain)}."
    )


def _cost() -> str:
    name, sizes = speed.study("step"), " and ".join(map(str, _BATCH_SIZES))
    plain = results.recorded(name).query("width == 128 and threads == 1")
    times = plain.set_index(["contender", "rows"]).ms
    ours, peer = (
        " and ".join(f"{times[contender, rows]:.1f}" for rows in _BATCH_SIZES)
        for contender in (speed_step.DEFAULT, speed_step.JUMBOT)
    )
    processors = {machine.split(",")[0] for machine in results.machines(name)}
    return (
        f"**A step costs** the target batch's pass through your network, which about doubles its "
        f"work and its activation memory, and then the loss. With its backward pass, at batches of "
        f"{sizes} and 128 features, the loss takes {ours} ms on one thread of an "
        f"{' or '.join(sorted(processors))}. JUMBOT on POT takes {peer} ms."
    )


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count > 1)}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
