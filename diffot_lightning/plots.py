"""Pictures of what the alignment is doing, and a callback that sends them to a logger.

Each takes an ``Alignment``: ``callback.alignment``, or the result of ``AlignmentLoss.align``.
None needs the target's labels. Target rows are shown by the class that is predicted for them.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.decomposition import PCA

from diffot_lightning._tensors import check_count
from diffot_lightning.training.base.internals import Callback
from diffot_lightning.training.callback import DiffusionOT
from diffot_lightning.training.loss import Alignment

_BAR = 0.4  # a bar's width, of which a class has two


def mass_by_class(alignment: Alignment) -> np.ndarray:
    """The share of the plan's mass from each source class (row) to each predicted class."""
    classes, probabilities = alignment.domains.classes, alignment.domains.probabilities
    if alignment.plan is None or classes is None or probabilities is None:
        raise ValueError(
            "This alignment has no plan between classes. For regression, multi-label and "
            "label-free tasks, use plot_embeddings."
        )
    matrix = alignment.plan.matrix
    one_hot = torch.eye(probabilities.shape[1]).to(matrix)
    moved = one_hot[classes].T @ matrix @ one_hot[probabilities.argmax(1)]
    return (moved / moved.sum()).cpu().numpy()


def plot_plan(
    alignment: Alignment, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Figure:
    """The plan by class. Mass off the diagonal is pushing predictions to another class."""
    moved, (figure, ax) = mass_by_class(alignment), _canvas(ax)
    figure.colorbar(ax.imshow(moved, cmap="Blues", vmin=0), ax=ax, label="Share of the mass")
    ax.set(title="The plan by class", xlabel="Predicted target class", ylabel="Source class")
    for axis in (ax.xaxis, ax.yaxis):
        _name_classes(axis, names)
    return figure


def plot_mass(
    alignment: Alignment, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Figure:
    """The mass per class. A class that sends far less than its share is rare in the target."""
    sent, (figure, ax) = mass_by_class(alignment).sum(1), _canvas(ax)
    rows = np.bincount(_numpy(alignment.domains.classes), minlength=len(sent))
    _bars(ax, rows / rows.sum(), -_BAR, color="0.7", label="Source rows")
    _bars(ax, sent, 0, color="C0", label="Mass sent")
    ax.set(title="The mass per class", xlabel="Source class", ylabel="Share")
    ax.margins(y=0.25)
    ax.set_ylim(bottom=0)
    ax.legend(ncols=2, loc="upper center", frameon=False)
    _name_classes(ax.xaxis, names)
    return figure


def plot_embeddings(alignment: Alignment, ax: Axes | None = None) -> Figure:
    """Both domains' features on their first two principal components, coloured by class."""
    domains, (figure, ax) = alignment.domains, _canvas(ax)
    features = _numpy(torch.cat([domains.source, domains.target]))
    points = PCA(2, random_state=0).fit_transform(np.pad(features, ((0, 0), (0, 1))))
    source, target = np.split(points, [len(domains.source)])
    colours: Any = ("tab:blue", "tab:orange")
    if domains.classes is not None and (probabilities := domains.probabilities) is not None:
        palette = colormaps["tab10" if probabilities.shape[1] <= 10 else "tab20"]
        colours = [
            palette(_numpy(c) % palette.N) for c in (domains.classes, probabilities.argmax(1))
        ]
    ax.scatter(
        source[:, 0], source[:, 1], c=colours[0], s=30, alpha=0.35, linewidths=0, label="Source"
    )
    ax.scatter(
        target[:, 0], target[:, 1], c=colours[1], s=20, marker="x", linewidths=1, label="Target"
    )
    ax.set(title="The features", xlabel="First component", ylabel="Second component")
    ax.legend()
    return figure


def _bars(ax: Axes, heights: np.ndarray, left: float, **style: Any) -> None:
    """Draw them as one outline, since a thousand bars of their own take seconds."""
    edges = np.add.outer(np.arange(len(heights)), [left, left + _BAR]).ravel()
    ax.fill_between(edges, np.outer(heights, [1, 0]).ravel(), step="post", linewidth=0, **style)


def _canvas(ax: Axes | None) -> tuple[Figure, Axes]:
    # A bare Figure is outside pyplot, so it needs no display and is freed like any object.
    ax = ax or Figure(figsize=(4.5, 3.8), layout="constrained").subplots()
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure, ax


def _name_classes(axis: Any, names: Sequence[str] | None) -> None:
    if names is None:
        axis.set_major_locator(MaxNLocator(integer=True))
    else:
        rotation = 90 if axis.axis_name == "x" else 0
        axis.set_ticks(range(len(names)), names, rotation=rotation, parse_math=False)


def _numpy(tensor: Any) -> np.ndarray:
    return tensor.cpu().numpy()


class AlignmentPlots(Callback):
    """Send the three plots of a :class:`DiffusionOT` to the trainer's loggers.

    They reach TensorBoard, Weights & Biases and MLflow. Each of several targets has its own.

    Parameters
    ----------
    every_n_steps
        How many optimiser steps lie between plots.
    names
        The classes' names, in the order of the logits.
    """

    def __init__(self, every_n_steps: int = 200, names: Sequence[str] | None = None) -> None:
        check_count("every_n_steps", every_n_steps)
        self.every_n_steps = every_n_steps
        self.names = names
        self._latest = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        aligners = [callback for callback in trainer.callbacks if isinstance(callback, DiffusionOT)]
        if stage == "fit" and not trainer.fast_dev_run and not (aligners and _senders(trainer)):
            raise ValueError(
                "AlignmentPlots needs a DiffusionOT among the callbacks, and a logger that takes "
                f"pictures: {', '.join(_SENDERS)}."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        step = trainer.global_step
        if step == self._latest or step % self.every_n_steps or not trainer.is_global_zero:
            return
        self._latest = step
        aligner = next(c for c in trainer.callbacks if isinstance(c, DiffusionOT))
        for target, alignment in aligner.alignments.items():
            for name, figure in self._figures(alignment).items():
                canvas = FigureCanvasAgg(figure)
                canvas.draw()
                pixels = np.asarray(canvas.buffer_rgba())[..., :3].copy()
                for send in _senders(trainer):
                    send("/".join(filter(None, ("diffot", target, name))), pixels, step)

    def _figures(self, alignment: Alignment) -> dict[str, Figure]:
        if alignment.plan is None:
            return {}
        figures = {"embeddings": plot_embeddings(alignment)}
        if alignment.domains.probabilities is not None:
            figures["plan"] = plot_plan(alignment, self.names)
            figures["mass_per_class"] = plot_mass(alignment, self.names)
        return figures


def _to_tensorboard(logger: Any, name: str, pixels: np.ndarray, step: int) -> None:
    logger.experiment.add_image(name, pixels, step, dataformats="HWC")


def _to_wandb(logger: Any, name: str, pixels: np.ndarray, step: int) -> None:
    logger.log_image(name, [pixels], step)


def _to_mlflow(logger: Any, name: str, pixels: np.ndarray, step: int) -> None:
    # A name is a path here, so only what MLflow allows in the name of a metric is kept.
    folder = re.sub(r"[^\w\- /]", "_", name)
    logger.experiment.log_image(logger.run_id, pixels, f"{folder}/step_{step:08}.png")


#: By the logger's name, because each of Lightning's two packages has classes of its own.
_SENDERS = {
    "TensorBoardLogger": _to_tensorboard,
    "WandbLogger": _to_wandb,
    "MLFlowLogger": _to_mlflow,
}


def _senders(trainer: Any) -> list[Callable[[str, np.ndarray, int], None]]:
    return [
        partial(send, logger)
        for logger in trainer.loggers
        for name, send in _SENDERS.items()
        if any(kind.__name__ == name for kind in type(logger).__mro__)
    ]
