"""What the user told the callback of their module, and layers by the names that they know."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from diffot_lightning import _torch
from diffot_lightning.training.base import batches
from diffot_lightning.training.loss.label_losses import LabelLoss


@dataclass(frozen=True)
class Hints:
    """The callback's arguments that bear on discovery."""

    features: nn.Module | None
    head: nn.Module | None
    #: A function of the batch, a key or an index; False for no labels; None to find them.
    labels: Any
    task: LabelLoss | None

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.features, self.head) if layer is not None]

    @property
    def field(self) -> Callable[[Any], Tensor] | None:
        """What reads the named labels from a batch."""
        return None if self.labels is None or self.labels is False else self._read_labels

    def _read_labels(self, batch: Any) -> Tensor:
        key, items = self.labels, batches.children(batch) or {}
        if callable(key):
            labels = key(batch)
        elif key in items or (isinstance(key, int) and -len(items) <= key < 0):
            labels = items[key if key in items else len(items) + key]
        elif isinstance(key, str) and hasattr(batch, key):
            labels = getattr(batch, key)
        else:
            raise ValueError(f"labels={key!r} is not in the batch, which has {list(items)}.")
        if not isinstance(labels, Tensor):
            raise TypeError(f"labels= gave a {type(labels).__name__}. It must give a tensor.")
        return labels


def plain_path(path: str) -> str:
    """A path without the levels that wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _torch.WRAPPERS)


def path_of(root: nn.Module, layer: nn.Module) -> str:
    """The path that would name ``layer``."""
    return next(plain_path(path) for path, module in root.named_modules() if module is layer)


def resolve(root: nn.Module, layer: str | nn.Module | None, argument: str) -> nn.Module | None:
    """The submodule that a path names, or an error that lists the likely paths."""
    paths = {
        plain_path(path): module for path, module in root.named_modules(remove_duplicate=False)
    }
    if layer is None or any(layer is module for module in root.modules()):
        return layer  # type: ignore[return-value]
    if not isinstance(layer, str):
        raise ValueError(f"{argument}= is not a part of the module. Name it by its path instead.")
    if plain_path(layer) not in paths:
        likely = get_close_matches(layer, list(paths)[1:], n=5, cutoff=0)
        raise ValueError(f"{argument}={layer!r} names no submodule. The likely ones are {likely}.")
    return paths[plain_path(layer)]
