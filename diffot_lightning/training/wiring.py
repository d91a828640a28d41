"""Where a training step keeps its features, predictions and labels, and how that is found."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning.training import batches
from diffot_lightning.training.label_losses import CrossEntropy, LabelLoss
from diffot_lightning.training.lineage import Lineage, Origin, Visit
from diffot_lightning.training.trace import LOSSES, LayerCall, LossCall, Trace, as_logits, pooled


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
    # torch.compile and checkpoint wrappers add levels that users do not write.
    paths = {_plain(path): module for path, module in root.named_modules(remove_duplicate=False)}
    if layer is None or any(layer is module for module in root.modules()):
        return layer  # type: ignore[return-value]
    if not isinstance(layer, str):
        raise ValueError(f"{argument}= is not a part of the module. Name it by its path instead.")
    if _plain(layer) not in paths:
        likely = get_close_matches(layer, list(paths)[1:], n=5, cutoff=0)
        raise ValueError(f"{argument}={layer!r} names no submodule. The likely ones are {likely}.")
    return paths[_plain(layer)]


def _plain(path: str) -> str:
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in path.split(".") if part not in wrappers)


def path_of(root: nn.Module, layer: nn.Module) -> str:
    """The path that would name ``layer``."""
    return next(_plain(path) for path, module in root.named_modules() if module is layer)


@dataclass(frozen=True)
class LossSite:
    """The user's own loss on the labels: which calls of which function, and which way round."""

    function: Callable[..., Tensor]
    numbers: tuple[int, ...]
    predicted: int  # which operand holds the predictions

    def calls(self, trace: Trace) -> list[LossCall]:
        """The calls in one run. Mixup makes several, and not always the same number."""
        calls = [call for call in trace.losses if call.function is self.function]
        if len(calls) <= self.numbers[0]:
            return []
        predictions = calls[self.numbers[0]].operands[self.predicted]
        return [
            call
            for number, call in enumerate(calls)
            if number in self.numbers or call.operands[self.predicted] is predictions
        ]


@dataclass(frozen=True)
class Wiring:
    """How to read a run of the step."""

    #: The layer whose output is the features. If None, they are the head's input.
    features: nn.Module | None
    head: nn.Module | None
    head_call: int
    loss: LossSite | None
    #: Whether the head's output is the predictions. If not, the loss is given them.
    direct: bool
    #: What reads the labels from a batch. If None, the loss is given them, if anything is.
    labels: Callable[[Any], Tensor] | None
    #: The paths in the batch that the network reads, and those that hold labels.
    inputs: frozenset[batches.Path]
    label_paths: frozenset[batches.Path]

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.features, self.head) if layer is not None]

    def has_features(self, trace: Trace) -> bool:
        """Whether a run has come as far as the features."""
        if self.features is None:
            return self._head_ran(trace)
        return bool(trace.calls.get(self.features))

    def complete(self, trace: Trace) -> bool:
        """Whether a run has come as far as the features and the predictions."""
        if self.loss is not None and not self.direct:
            return self.has_features(trace) and bool(self.loss.calls(trace))
        return self.has_features(trace) and (self.head is None or self._head_ran(trace))

    def _head_ran(self, trace: Trace) -> bool:
        return self.head is not None and len(trace.calls.get(self.head, ())) > self.head_call

    def read_features(self, trace: Trace) -> Tensor:
        """The (rows, width) features of a run."""
        layer = self.head if self.features is None else self.features
        features = None
        if layer is not None and self.has_features(trace):
            call = trace.calls[layer][self.head_call if self.features is None else 0]
            features = call.clean_input if self.features is None else call.output
        if layer is None or features is None:
            raise RuntimeError(
                "The layer that gives the features did not run, or held no tensor. Name one that "
                "runs at every step with features=. If its code was compiled before this fit, "
                "call torch._dynamo.reset() first."
            )
        return pooled(features, layer)

    def read_predictions(self, trace: Trace, rows: int) -> Tensor | None:
        """The (rows, k) predictions of a complete run, as the user's loss would see them."""
        if self.loss is not None and not self.direct:
            given = self.loss.calls(trace)[0].operands[self.loss.predicted]
            return as_logits(given, self.loss.function).reshape(rows, -1)
        if self.head is None:
            return None
        output = trace.calls[self.head][self.head_call].output
        return None if output is None else pooled(output, self.head)

    def read_labels(
        self, trace: Trace, batch: Any, total: Tensor, rows: int
    ) -> tuple[Tensor | None, LabelLoss | None]:
        """The source's labels and their task, given the loss that the step returned."""
        calls = self.loss.calls(trace) if self.loss else []
        task = LOSSES[calls[0].function](calls[0].options) if calls else None
        if self.labels is not None:
            return self.labels(batch), task
        if self.loss is None:
            return None, None
        if task is None or not _per_row(calls[0].operands[self.loss.predicted], rows):
            raise RuntimeError(
                f"This step did not call {self.loss.function.__name__} on every row, as the first "
                "did. Say where the labels are with labels=."
            )
        labels = [_labels_of(call, 1 - self.loss.predicted, rows) for call in calls]
        if all(other is labels[0] or torch.equal(other, labels[0]) for other in labels[1:]):
            return labels[0], task
        if isinstance(task, CrossEntropy):
            width = calls[0].operands[0].shape[1]
            labels = [task.distribution(part, width) for part in labels]
        shares = _shares(total, calls)
        return sum(s * part.to(s) for s, part in zip(shares, labels, strict=True)), task  # type: ignore[return-value]

    def describe(self, root: nn.Module) -> str:
        """What was found, in the words of the callback's arguments."""
        if self.features is not None:
            parts = [f"the output of {path_of(root, self.features)!r}"]
        else:
            parts = ["the input of the head"]
        if self.head is not None:
            parts.append(f"the head is {path_of(root, self.head)!r}")
        if self.loss is not None:
            parts.append(f"the label term follows {self.loss.function.__name__}")
        elif self.head is None or self.labels is None:
            parts.append("there is no label term")
        return "; ".join(parts)


def _labels_of(call: LossCall, operand: int, rows: int) -> Tensor:
    labels = call.operands[operand].detach()
    if call.function is F.kl_div and call.options["log_target"]:
        labels = labels.exp()
    return labels if labels.shape[:1] == (rows,) else labels.reshape(rows, -1)


def _shares(total: Tensor, calls: list[LossCall]) -> Tensor:
    """Each call's share in the total loss, which is how mixup weighs its two sets of labels."""
    values = [call.value for call in calls]
    slopes = torch.autograd.grad(total, values, retain_graph=True, materialize_grads=True)  # type: ignore[arg-type]
    shares = torch.stack([slope.mean() for slope in slopes])
    if shares.min() < 0 or shares.sum() == 0:
        raise RuntimeError(
            "The step scores its predictions against several sets of labels, and not as a "
            "mixture. Say which to use with labels=."
        )
    return shares / shares.sum()


def _per_row(predictions: Tensor, rows: int) -> bool:
    """Whether these are one prediction a row, and not one a pixel, a token or a pair."""
    if rows == 1:
        return predictions.squeeze().ndim <= 1
    return predictions.shape[:1] == (rows,) and sum(size > 1 for size in predictions.shape) <= 2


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
        if named and _per_row(call.operands[predicted], visit.output_shape[0]):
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
            "segmentation, self-supervision or a head that is no module, name the layer to align "
            "with features=."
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
