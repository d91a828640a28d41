"""Finding a step's wiring, from the lineage of its first run and the user's hints."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.replay.lineage import Lineage, Origin, Visit
from diffot_lightning.training.replay.trace import LayerCall, LossCall
from diffot_lightning.training.replay.wiring import LossSite, Wiring, path_of, per_row, plain_path


@dataclass(frozen=True)
class Hints:
    """What the user told the callback."""

    features: nn.Module | None
    head: nn.Module | None
    #: A function of the batch, a key or an index; False for no labels; None to find them.
    labels: Any

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.features, self.head) if layer is not None]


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


@dataclass(frozen=True)
class _Candidate:
    """A loss that compares the network's predictions with labels."""

    call: LossCall
    predicted: int
    origin: Origin
    label_paths: frozenset[batches.Path]

    @property
    def visit(self) -> Visit | None:
        return self.origin.layer[0] if self.origin.layer else None


def _candidates(lineage: Lineage, hints: Hints) -> list[_Candidate]:
    found = []
    for call, origins in zip(lineage.losses, lineage.loss_origins, strict=True):
        predicted = int(origins[1].learned and not origins[0].learned)
        output, labels = origins[predicted], origins[1 - predicted]
        # Labels come from the batch, and not from the network (distillation), its input
        # (reconstruction) or thin air (the diagonal of a contrastive loss).
        real = bool(labels.paths) and not labels.paths & output.paths
        if labels.learned or not output.learned or not (real or hints.labels is not None):
            continue
        candidate = _Candidate(call, predicted, output, labels.paths - output.paths)
        if hints.features is not None:
            visit = next((v for v in lineage.visits if v.module is hints.features), None)
        else:
            visit = candidate.visit
        if visit is None or not visit.output_shape:
            continue
        layer = None if candidate.visit is None else candidate.visit.module
        named = hints.head is None or layer in set(hints.head.modules())
        if named and per_row(call.operands[predicted], visit.output_shape[0]):
            found.append(candidate)
    return found


def _main(candidates: list[_Candidate]) -> _Candidate:
    """The first loss, or the loss on the same labels whose head runs last (GoogLeNet's has two)."""
    same = [other for other in candidates if other.label_paths == candidates[0].label_paths]
    return max(same, key=lambda other: other.visit.start if other.visit else -1)


def settled(lineage: Lineage, hints: Hints) -> bool:
    """Whether the rest of the step could no longer change what :func:`find` returns."""
    if not (candidates := _candidates(lineage, hints)):
        return False
    head = _main(candidates).visit
    return head is None or not any(
        visit.start > (head.end or 0) and visit.trains and visit.output_shape == head.output_shape
        for visit in lineage.visits
        if isinstance(visit.module, type(head.module))
    )


def find(lineage: Lineage, hints: Hints, batch: Any) -> tuple[Wiring, list[Visit]]:
    """Work the wiring out, and return it with the calls that it reads.

    ``lineage`` can afterwards be read like any other trace.
    """
    candidates = _candidates(lineage, hints)
    main = _main(candidates) if candidates else None
    features = _first_visit(lineage, hints.features, "features")
    head = _first_visit(lineage, hints.head, "head")
    layer = main.origin.layer if main else None
    if layer is not None and hints.head in (None, layer[0].module):
        head, call = layer
        unread = [LayerCall(None, None, None)] * head.number
        lineage.calls[head.module] = [*unread, call]
    if features is None and head is None:
        raise RuntimeError(
            "DiffusionOT could not tell which layer predicts the labels: no torch.nn.functional "
            "loss compared one layer's output, row by row, with labels from the batch. For a "
            "hand-written loss, name the last layer with head= (and the labels with labels=). For "
            "segmentation, an autoencoder, self-supervision or a head that is no module, name the "
            "layer to align with features=."
        )

    visits = [visit for visit in (features, head) if visit is not None]
    _check(lineage, features, visits)
    inputs = frozenset().union(
        *(visit.reads for visit in visits), main.origin.paths if main else ()
    )
    wiring = Wiring(
        features=hints.features,
        head=head.module if head else None,
        head_call=head.number if head else 0,
        loss=None,
        direct=True,
        labels=None,
        inputs=inputs,
        label_paths=frozenset(),
    )
    if hints.labels is False:
        return wiring, visits
    if main is not None:
        wiring = _with_loss(wiring, lineage, main, candidates)
    key = hints.labels
    if key is None and main is None and head is not None:
        key = _spare_tensor(batch, inputs)
    return (wiring if key is None else _with_labels(wiring, key, batch)), visits


def _first_visit(lineage: Lineage, layer: nn.Module | None, argument: str) -> Visit | None:
    visit = next((visit for visit in lineage.visits if visit.module is layer), None)
    if layer is not None and (visit is None or not visit.output_shape):
        ran = list(dict.fromkeys(path_of(lineage.root, v.module) for v in lineage.visits))
        raise RuntimeError(
            f"{argument}={path_of(lineage.root, layer)!r} gave no tensor before training_step's "
            f"loss. The last layers to run were {ran[-8:]}."
        )
    return visit


def _check(lineage: Lineage, features: Visit | None, visits: list[Visit]) -> None:
    for visit in visits:
        if visit.in_reentrant_checkpoint:
            raise RuntimeError(
                f"{path_of(lineage.root, visit.module)!r} runs inside a reentrant checkpoint, "
                "where its tensors have no gradient. Checkpoint with use_reentrant=False, or name "
                "a layer outside it with features=."
            )
    if features and sum(visit.module is features.module for visit in lineage.visits) > 1:
        warnings.warn(
            f"{path_of(lineage.root, features.module)!r} runs more than once in a step. "
            "DiffusionOT aligns the output of its first call.",
            stacklevel=2,
        )


def _with_loss(
    wiring: Wiring, lineage: Lineage, main: _Candidate, candidates: list[_Candidate]
) -> Wiring:
    function = main.call.function
    mixed = [other.call for other in candidates if other.visit is main.visit]
    calls = [call for call in lineage.losses if call.function is function]
    numbers = tuple(i for i, call in enumerate(calls) if any(call is other for other in mixed))
    direct = main.origin.direct and main.visit is not None and main.visit.module is wiring.head
    return replace(
        wiring,
        loss=LossSite(function, numbers, main.predicted),
        direct=direct and function is not F.binary_cross_entropy,
        label_paths=frozenset().union(*(other.label_paths for other in candidates)),
    )


def _spare_tensor(batch: Any, inputs: frozenset[batches.Path]) -> Callable[[Any], Tensor]:
    """Take the labels to be the one tensor that the network does not read."""
    spare = [path for path, _ in batches.tensors(batch) if path not in inputs]
    if len(spare) != 1:
        raise RuntimeError(
            f"DiffusionOT could not tell the labels among {[*map(batches.describe, spare)]}. Pass "
            "labels= a key, an index or a function of the batch, or False to do without."
        )
    return lambda batch: dict(batches.tensors(batch))[spare[0]]


def _with_labels(wiring: Wiring, key: Any, batch: Any) -> Wiring:
    def read(batch: Any) -> Tensor:
        if callable(key):
            return key(batch)
        items = batches.children(batch) or {}
        if key in items or (isinstance(key, int) and -len(items) <= key < 0):
            return items[key if key in items else len(items) + key]
        if isinstance(key, str) and key in getattr(batch, "_fields", ()):
            return getattr(batch, key)
        raise ValueError(f"labels={key!r} is not in the batch, which has {list(items)}.")

    labels = read(batch)
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels= gave a {type(labels).__name__}. It must give a tensor.")
    paths = {path for path, tensor in batches.tensors(batch) if tensor is labels}
    if paths & wiring.inputs:
        raise ValueError(
            "The network reads the tensor that labels= names, but the target has no labels to "
            "give it. Name a layer that comes before their use with features=, and no head=."
        )
    return replace(wiring, labels=read, label_paths=wiring.label_paths | paths)
