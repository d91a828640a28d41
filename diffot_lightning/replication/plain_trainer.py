"""A Trainer for measurements: it writes nothing, and says nothing."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning


@contextmanager
def without_advice() -> Iterator[None]:
    """Keep Lightning's greetings and tips out of a study of a hundred fits."""
    disabled = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*LeafSpec")  # between Lightning and torch
            yield
    finally:
        logging.disable(disabled)


def fit_quietly(
    model: LightningModule, loaders: Sequence[Any], callbacks: Sequence[Callback], **options: Any
) -> None:
    """Fit on one device, with a training loader and perhaps a validation loader."""
    options.setdefault("accelerator", "cpu")
    with without_advice(), warnings.catch_warnings(action="ignore"):
        trainer = Trainer(
            callbacks=list(callbacks),
            devices=1,
            max_epochs=-1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(model, *loaders)
