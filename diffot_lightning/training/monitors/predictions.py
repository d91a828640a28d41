"""Running a model over a data set with no Trainer, and leaving it as it was found."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from diffot_lightning._tensors import at_least_float32, check_count
from diffot_lightning.training.base.batches import mapped
from diffot_lightning.training.base.patching import kept_randomness, seeded
from diffot_lightning.training.target.loaders import check_target

Model = Callable[[Any], Any]


@dataclass(frozen=True)
class Reading:
    """A model's predictions for some rows, and what its last linear layer read, if it has one."""

    predictions: np.ndarray
    features: np.ndarray | None


def count_target(target: Any) -> int:
    """The length of a data set whose rows can be named by index."""
    if isinstance(target, DataLoader):
        raise TypeError(
            "target is a DataLoader, but the rows to label are indices into a Dataset. Pass its "
            "dataset, with its collate_fn= if it has one."
        )
    indexed = hasattr(target, "__getitem__") and isinstance(target, Sized)
    if not indexed or isinstance(target, IterableDataset | Mapping | str):
        raise TypeError(
            f"target must be a Dataset with a length, whose rows can be found again by index, not "
            f"{type(target).__name__}. Put some rows of a stream in a list."
        )
    check_target(target)
    return len(target)


def read(
    models: dict[str, Model],
    target: Any,
    rows: np.ndarray,
    batch_size: int,
    collate_fn: Callable[[list[Any]], Any] | None,
) -> Iterator[tuple[np.ndarray, list[Reading]]]:
    """Each batch of ``rows``, and each named model's reading of the same inputs."""
    check_count("batch_size", batch_size)
    for name, model in models.items():
        if not callable(model):
            raise TypeError(f"{name} must map a batch of inputs to predictions, but is {model!r}.")
    for start in range(0, len(rows), batch_size):
        some = rows[start : start + batch_size]
        with seeded(start):
            (batch,) = DataLoader(target, batch_sampler=[some.tolist()], collate_fn=collate_fn)
            readings = [_read(name, model, _inputs(batch), some) for name, model in models.items()]
        yield some, readings


def _inputs(batch: Any) -> Any:
    """The ``x`` of ``x``, ``(x,)`` or ``(x, y)``. A batch of texts is a sequence too."""
    paired = isinstance(batch, list | tuple) and not isinstance(batch[0], str)
    return batch[0] if paired else batch


def _read(name: str, model: Model, inputs: Any, rows: np.ndarray) -> Reading:
    owner = getattr(model, "__self__", model)  # of a bound method
    weights = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    device = torch.device("cpu") if weights is None else weights.device
    with kept_randomness(device), _evaluating(owner) as read_by_linear:
        output = model(mapped(inputs, lambda _, tensor: tensor.to(device, copy=True)))
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    if not isinstance(output, Tensor | np.ndarray) or output.shape[:1] != rows.shape:
        found = f"shape {(*output.shape,)}" if hasattr(output, "shape") else type(output).__name__
        raise ValueError(
            f"{name} must return a tensor or an array with a row for each of {len(rows)} inputs, "
            f"not {found}. Wrap it in a function that picks out its predictions."
        )
    predictions = _array(output)
    if (
        predictions.dtype.kind == "f"
        and (broken := np.isnan(predictions) | np.isposinf(predictions)).any()
    ):
        row = rows[broken.nonzero()[0][0]]
        raise ValueError(f"{name} predicts NaN or infinity for row {row} of the target.")
    features = [x for x in read_by_linear if x.ndim == 2 and len(x) == len(rows)]
    return Reading(predictions, _array(features[0]) if features else None)


def _array(values: Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values.astype(str) if values.dtype == object else values.copy()
    values = values.detach().to("cpu", copy=True)
    return (at_least_float32(values) if values.is_floating_point() else values).numpy()


@contextmanager
def _evaluating(owner: Any) -> Iterator[list[Tensor]]:
    """Evaluate every module that runs, even inside a plain function, and then put it back.

    The list that this yields holds the input of the latest linear layer.
    """
    seen: set[nn.Module] = set()
    latest: list[Tensor] = []
    thread = threading.get_ident()

    def meet(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() != thread:
            return
        if isinstance(module, nn.Linear) and arguments:
            latest[:] = arguments[:1]
        if module in seen:
            return
        for part in set(module.modules()) - seen:
            seen.add(part)
            undo.callback(setattr, part, "training", part.training)
            part.training = False
            for name, buffer in part.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):  # it works on a copy
                    undo.callback(setattr, part, name, buffer)
                    setattr(part, name, buffer.clone())

    with torch.no_grad(), torch.compiler.set_stance("force_eager"), ExitStack() as undo:
        undo.callback(register_module_forward_pre_hook(meet).remove)
        if isinstance(owner, nn.Module):
            meet(owner, ())
        yield latest


def probabilities(scores: np.ndarray) -> Tensor:
    """(n, classes) probabilities, from themselves or from logits."""
    values = torch.as_tensor(scores, dtype=torch.float32)
    sums = values.sum(1)
    # The tolerance is that of probabilities in half precision.
    given = values.min() >= 0 and torch.allclose(sums, torch.ones_like(sums), atol=0.02)
    return values if given else values.softmax(1)
