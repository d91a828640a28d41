"""Redraw the README's picture and the guide's from the demo.

Run ``python -m diffot_lightning.replication.publish.pictures book/images``.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch.utils.data import TensorDataset

from diffot_lightning import DiffusionOT, demo, plots


def draw(folder: Path) -> None:
    """Train the demo's two models, and save ``adapted.png`` and ``seeing.png``."""
    source, target = demo.domains()
    callback = DiffusionOT(TensorDataset(target.tensors[0]))
    models = {"Source only": demo.train(source), "With DiffusionOT": demo.train(source, callback)}
    folder.mkdir(parents=True, exist_ok=True)

    figure = Figure(figsize=(8, 3.5), layout="constrained")
    images, digits = (torch.cat(pair) for pair in zip(source.tensors, target.tensors, strict=True))
    for ax, (name, model) in zip(figure.subplots(1, 2), models.items(), strict=True):
        features = model.network[:-1](images).detach().numpy()
        ours, theirs = np.split(TSNE(random_state=0).fit_transform(features), [len(source)])
        ax.scatter(
            ours[:, 0], ours[:, 1], 50, digits[: len(source)], cmap="tab10", alpha=0.15, lw=0
        )
        ax.scatter(
            theirs[:, 0], theirs[:, 1], 9, digits[len(source) :], marker="x", cmap="tab10", lw=0.7
        )
        ax.set(
            title=f"{name}: {demo.accuracy(model, target):.0%} on the target", xticks=[], yticks=[]
        )
    figure.supxlabel(
        "t-SNE of the features. Pale dots: source. Crosses: target. Colour: true digit.", size=9
    )
    figure.savefig(folder / "adapted.png", dpi=110)

    assert callback.alignment is not None
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    plots.plot_plan(callback.alignment, ax=left)
    plots.plot_mass(callback.alignment, ax=middle)
    plots.plot_embeddings(callback.alignment, ax=right)
    figure.savefig(folder / "seeing.png", dpi=100)


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
