"""Train one plain LightningModule with and without the callback.

Run it as ``python -m diffot_lightning.demo``. It uses scikit-learn's bundled digits, so it
downloads nothing.
"""

import logging
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
from scipy.ndimage import rotate
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import DiffusionOT


class Classifier(pl.LightningModule):
    """An ordinary module, which knows nothing of domains."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            *(nn.Flatten(), nn.Linear(64, 128), nn.ReLU()),
            *(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, digits = batch
        return nn.functional.cross_entropy(self.network(images), digits)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3)


def domains() -> tuple[TensorDataset, TensorDataset]:
    """Two disjoint halves of the digits. The second is tilted by 20° and printed on grey."""
    digits = load_digits()
    source, target = np.array_split(np.random.default_rng(0).permutation(len(digits.target)), 2)
    images = digits.images / 16
    images[target] = 0.3 + 0.7 * rotate(images[target], 20, axes=(1, 2), reshape=False, order=1)
    pixels, labels = torch.tensor(images).float(), torch.tensor(digits.target)
    return TensorDataset(pixels[source], labels[source]), TensorDataset(
        pixels[target], labels[target]
    )


def train(source: TensorDataset, *callbacks: pl.Callback) -> Classifier:
    """Train from the same start, with whatever callbacks are given."""
    torch.manual_seed(0)
    model = Classifier()
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=500,
        max_epochs=-1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(source, batch_size=128, shuffle=True, drop_last=True))
    return model


@torch.no_grad()
def accuracy(model: Classifier, data: TensorDataset) -> float:
    """The share of ``data`` that the model gets right."""
    images, digits = data.tensors
    return float((model.network(images).argmax(1) == digits).float().mean())


def main() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.set_num_threads(1)  # a network this small only waits on more
    source, target = domains()
    unlabelled = TensorDataset(target.tensors[0])
    print(
        f"Source: {len(source)} labelled digits. Target: {len(target)} others, tilted and greyed."
    )
    print(
        f"Target accuracy without the callback: {accuracy(train(source), target):.1%}", flush=True
    )
    adapted = train(source, DiffusionOT(unlabelled))
    print(f"Target accuracy with DiffusionOT:     {accuracy(adapted, target):.1%}")


if __name__ == "__main__":
    main()
