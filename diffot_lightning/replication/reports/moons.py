"""Two moons in pictures: the errors, the plans, and the steps that the two costs suggest."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import ot
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import softmax

from diffot_lightning.geometry import diffusion_cost
from diffot_lightning.replication.datasets.moons import moons
from diffot_lightning.replication.protocols.moons import METHODS, make_transport

_COLORS = np.array(["#c0392b", "#2166ac"])


def _draw_moons(ax: Axes, source: np.ndarray, y: np.ndarray, target: np.ndarray) -> None:
    ax.scatter(
        source[:, 0], source[:, 1], s=12, facecolors="none", edgecolors=_COLORS[y], label="source"
    )
    ax.scatter(target[:, 0], target[:, 1], s=12, c=_COLORS[y], marker="s", label="target")
    ax.set(aspect="equal", xticks=[], yticks=[])


def plot_errors(table: pd.DataFrame) -> Figure:
    """Table 5 as curves: ours solid, and the paper's dotted."""
    figure, ax = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    table = table.drop("Mean")
    for index, name in enumerate(table.columns.unique(0)):
        ax.plot(table[name, "ours"], "o-", color=f"C{index}", markersize=4, label=name)
        if "quoted" in table[name]:
            ax.plot(table[name, "quoted"], ":", color=f"C{index}")
    ax.plot([], ":", color="0.3", label="quoted")
    ax.set(xlabel="Rotation", ylabel="Target error")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


def plot_plans(seed: int, reg: float, eps: Any, angle: float = 40) -> Figure:
    """The ten heaviest links into the target sample of each class that diffusion helps the most."""
    source, y, target = moons(angle, seed)
    figure, axes = plt.subplots(2, 4, figsize=(9, 4.7), layout="constrained")
    plans = {
        method: make_transport(method, reg, eps).fit(Xs=source, ys=y, Xt=target).coupling_
        for method in ("diffusion-ot", "ot", "ot-reg", "ot-laplace")
    }
    own = {name: (plan * (y[:, None] == y)).sum(0) / plan.sum(0) for name, plan in plans.items()}
    for column, (method, plan) in zip(axes.T, plans.items(), strict=True):
        for label, ax in enumerate(column):
            j = np.where(y == label, own["diffusion-ot"] - own["ot"], -np.inf).argmax()
            _draw_moons(ax, source, y, target)
            for i in plan[:, j].argsort()[-10:]:
                line = np.array([source[i], target[j]])
                ax.plot(*line.T, c=_COLORS[y[i]], alpha=max(plan[i, j], 0) / plan[:, j].max())
            ax.scatter(*target[j], s=70, marker="s", facecolors="none", edgecolors="black", lw=2)
            ax.set_xlabel(f"{own[method][j]:.0%} from its own class")
        column[0].set_title(
            f"{METHODS[method]}\n({own[method].mean():.0%} over all samples)", size=10
        )
    for ax, name in zip(axes[:, 0], ("Figure 1", "Figure 3"), strict=True):
        ax.set_ylabel(name)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def plot_fields(seed: int, eps: Any, angle: float = 60) -> Figure:
    """From each target sample, the direction of the source's mean under exp(−cost)."""
    source, y, target = moons(angle, seed)
    costs = {
        "(a) Diffusion cost": diffusion_cost(source, y, target, eps=eps),
        "(b) Squared distance": ot.dist(source, target),
    }
    figure, axes = plt.subplots(1, 2, figsize=(9, 4.4), layout="constrained")
    for ax, (title, cost) in zip(axes, costs.items(), strict=True):
        weights = softmax(-cost, axis=0).T
        steps = weights @ source - target
        steps /= np.linalg.norm(steps, axis=1, keepdims=True)
        favoured = (weights @ y > 0.5).astype(int)
        _draw_moons(ax, source, y, target)
        ax.quiver(*target.T, *steps.T, color=_COLORS[favoured], scale=14, width=0.004)
        ax.set(title=title, xlabel=f"{(favoured == y).mean():.0%} favour their own class")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
