"""The VisDA chapter: Tables 1b and 8, and Figure 5."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Claim, mean_and_sd, per_seed
from diffot_lightning.replication.protocols import image_study
from diffot_lightning.replication.protocols.recipes import METHODS
from diffot_lightning.replication.reports import deep as deep_report
from diffot_lightning.replication.reports.deep import methods_in

#: Run the chapter; see :func:`image_study.run`.
run = partial(image_study.run, "visda")

OFFICIAL = image_study.study("visda", "visda", "fine-tuned")
STAND_IN = image_study.study("visda", "office31", "frozen")

#: Table 1b: the mean and standard deviation of overall accuracy. m-POT is the paper's TS-POT.
TABLE_1B = {
    "DANN": (67.63, 0.34),
    "ALDA": (71.22, 0.12),
    "DeepJDOT": (69.58, 0.34),
    "JUMBOT": (72.97, 0.26),
    "m-POT": (75.65, 0.78),
    "Diffusion": (78.56, 0.15),
}
#: The paper's short names, in the alphabetical order of the class folders.
CLASSES = "plane bicycle bus car horse knife mcycle person plant sktbrd train truck".split()  # noqa: SIM905
#: Table 8: the accuracy on each class in each of the three runs.
TABLE_8 = {
    "DeepJDOT": [
        [88.6, 59.2, 70.1, 67.2, 87.6, 4.0, 90.4, 68.3, 93.5, 49.6, 88.4, 31.2],
        [91.3, 57.8, 69.0, 72.5, 84.5, 1.9, 89.9, 61.1, 91.9, 64.2, 84.9, 30.5],
        [87.8, 57.1, 70.9, 69.0, 87.2, 3.2, 91.7, 70.2, 92.3, 46.8, 87.5, 25.2],
    ],
    "JUMBOT": [
        [93.0, 53.4, 76.9, 76.6, 89.8, 2.1, 94.5, 76.2, 94.4, 71.2, 89.7, 18.4],
        [93.7, 56.9, 75.5, 71.8, 90.5, 3.5, 94.2, 77.6, 96.1, 60.6, 89.0, 27.4],
        [89.7, 57.0, 74.8, 77.3, 90.6, 1.5, 93.9, 74.6, 94.4, 69.9, 90.3, 24.6],
    ],
    "m-POT": [
        [94.4, 66.6, 78.8, 73.2, 93.4, 1.9, 95.2, 73.9, 94.8, 79.8, 88.4, 31.6],
        [95.1, 61.4, 82.1, 75.2, 91.9, 67.1, 94.8, 79.2, 96.2, 80.0, 89.8, 13.7],
        [93.1, 68.8, 81.6, 74.7, 93.8, 2.1, 94.4, 75.1, 95.9, 76.7, 90.8, 26.4],
    ],
    "Diffusion": [
        [95.0, 58.6, 82.3, 76.9, 95.5, 67.6, 95.1, 79.2, 95.3, 84.2, 89.7, 26.9],
        [95.0, 64.3, 85.2, 77.2, 95.5, 68.7, 94.0, 78.6, 94.7, 82.8, 88.9, 25.7],
        [94.8, 61.7, 85.5, 75.9, 95.7, 70.8, 94.1, 79.3, 95.2, 82.8, 87.8, 25.9],
    ],
}


def comparison() -> pd.DataFrame:
    """Table 1b, with the mean over classes, beside any runs recorded on VisDA itself."""
    runs = results.recorded(OFFICIAL)
    columns = {
        ("Paper", "overall"): {
            name: "{:.2f} ± {:.2f}".format(*row) for name, row in TABLE_1B.items()
        },
        ("Paper", "mean over classes"): {
            name: mean_and_sd(np.mean(rows, axis=1).tolist()) for name, rows in TABLE_8.items()
        },
    }
    for title, column in (("overall", "accuracy"), ("mean over classes", "class_mean")):
        columns["Ours", title] = {
            METHODS[method]: mean_and_sd(per_seed(runs, column, method=method))
            for method in methods_in(runs)
        }
    return pd.DataFrame(columns)


def per_class() -> pd.DataFrame:
    """Table 8, averaged over the seeds, then any runs recorded on VisDA itself."""
    rows = {("Paper", name): np.mean(values, axis=0) for name, values in TABLE_8.items()}
    runs = results.recorded(OFFICIAL)
    for method in methods_in(runs):
        own = runs[runs["method"] == method]["per_class"].tolist()
        rows["Ours", METHODS[method]] = np.mean(own, axis=0)
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows), CLASSES)


def plot_embeddings(runs: pd.DataFrame, dataset: str) -> Figure | None:
    """Figure 5: t-SNE of the target's features under each method. None if no run has one."""
    if "embedding" not in runs:
        return None
    drawn = runs.dropna(subset="embedding")
    figure, axes = plt.subplots(
        ncols=len(drawn), figsize=(8.5, 4.8), layout="constrained", squeeze=False
    )
    for axis, row in zip(axes[0], drawn.to_dict("records"), strict=True):
        for index, (name, points) in enumerate(row["embedding"].items()):
            style = {"color": f"C{index % 10}", "marker": "o^s"[index % 3], "markersize": 3}
            axis.plot(*np.transpose(points), linestyle="", label=name.replace("_", " "), **style)
        title = f"{METHODS[row['method']]}: {row['accuracy']:.1f}% over all classes"
        axis.set(title=title, xticks=[], yticks=[])
    handles, names = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=6, markerscale=2, frameon=False)
    figure.suptitle(f"t-SNE of target features: {dataset}, task {drawn['task'].iloc[0]}, seed 0")
    return figure


def claims() -> list[BaseClaim]:
    """TS-Diffusion-POT against TS-POT: overall, and on the class that Figure 5 points to."""
    runs, knife = results.recorded(OFFICIAL), CLASSES.index("knife")
    if not runs.empty:
        runs["knife"] = runs["per_class"].str[knife]
    folder = image_study.FOLDERS["visda"]
    overall = {name: mean for name, (mean, _) in TABLE_1B.items()}
    knives = {name: float(np.mean(rows, axis=0)[knife]) for name, rows in TABLE_8.items()}
    return [
        Claim(
            source=source,
            statement=f"VisDA: TS-Diffusion-POT {statement}",
            published=paper["Diffusion"],
            ours=(ours := per_seed(runs, column, method="diffusion")),
            baseline="TS-POT",
            published_baseline=paper["m-POT"],
            ours_baseline=per_seed(runs, column, method="m-pot"),
            deviations=deep_report.deviations(OFFICIAL, ours),
            needs=f"the images in `{folder}/train/` and `{folder}/validation/`, and a GPU",
            command="papermill notebooks/visda.ipynb out.ipynb -p profile paper -p record True",
        )
        for source, statement, column, paper in (
            ("Table 1b", "beats TS-POT", "accuracy", overall),
            ("Table 8, Figure 5", "recognises knives, which TS-POT confuses", "knife", knives),
        )
    ]
