"""Finding where a step compares its predictions with labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import shape_of, variety
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy, LabelLoss
from diffot_lightning.training.replay import positions, user_loss
from diffot_lightning.training.replay.probing.evidence import Evidence
from diffot_lightning.training.replay.probing.lineage import Origin, Visit
from diffot_lightning.training.replay.site import Site
from diffot_lightning.training.replay.taps import LossSite, Operand, Tap
from diffot_lightning.training.replay.trace import pull
from diffot_lightning.training.replay.user_loss import LossCall


@dataclass(frozen=True)
class Supervision:
    """One comparison of predictions with labels, and how to read it."""

    site: Site
    #: The origin of the predictions, and the loaded tensors that the labels came from.
    origin: Origin
    labels: frozenset[Path]
    #: How much it counts in the step's loss.
    strength: float = 0.0
    #: Whether the arguments of its loss give that loss's scale.
    plain: bool = False
    #: Whether lineage shows that its labels came from the batch.
    traced: bool = True


def by_known_losses(seen: Evidence) -> list[Supervision]:
    """The calls of torch's own losses that train one layer's output on labels."""
    lineage, groups = seen.lineage, {}  # type: ignore[var-annotated]
    for call, origins in zip(lineage.losses, lineage.loss_origins, strict=True):
        predicted = int(origins[1].learned and not origins[0].learned)
        output, given = origins[predicted], origins[1 - predicted]
        (slope,) = user_loss.slopes(seen.total, [call])
        # Labels do not come from the network, as they do in distillation.
        if given.learned or not output.learned or slope is None or slope <= 0:
            continue
        paths = seen.labels_among(given.paths, output)
        # Nor are they its input, as in reconstruction, unless they are a part of it.
        main = batches.at(seen.loaded, seen.main_of(output) or ())
        column = call.operands[1 - predicted].numel() < math.prod(shape_of(main))
        if paths or not given.paths or column or seen.hints.field:
            key = call.function, predicted, output.ends, output.feeds
            groups.setdefault(key, []).append((call, output, paths, float(slope), given))

    found = []
    for (function, predicted, *_), group in groups.items():
        same = [call for call in lineage.losses if call.function is function]
        first, output, paths, _, given = group[0]
        mixed = [part for part in group if _same_predictions(part[0], first, predicted)]
        looped = paths and any(part[2] == paths for part in group if part not in mixed)
        # Several cross-entropies on all rows are several tasks.
        whole = len(first.operands[0]) == batches.count_rows(seen.batch) if looped else False
        if looped and not (whole and isinstance(first.task, CrossEntropy)):
            continue  # one class at a time, as in some focal losses, which only gradients explain
        numbers = tuple(same.index(part[0]) for part in mixed)
        loss = LossSite(function, numbers, predicted, sum(part[3] for part in mixed))
        paths = frozenset().union(*(part[2] for part in mixed))
        if (site := _known_site(seen, loss, first, output, paths)) is not None:
            strength = loss.slope * (first.value.numel() if first.value is not None else 1)
            traced = bool(given.paths or seen.hints.field)
            if site.sampler is None or paths or not given.paths or seen.hints.field:
                for each in _at_every_call(seen, site, output):
                    found.append(Supervision(each, output, paths, strength, first.is_plain, traced))
    return found


def _at_every_call(seen: Evidence, site: Site, origin: Origin) -> list[Site]:
    """The site, and its like wherever one loss takes rows from several calls of the head."""
    if not site.selects or site.head is None:
        return [site]
    numbers = sorted(v.number for v in origin.ends if v.module is site.features.layer and v.call)
    taps = ((replace(site.features, number=n), replace(site.head, number=n)) for n in numbers)
    return [replace(site, features=f, head=h, predictions=h) for f, h in taps] or [site]


def _same_predictions(call: LossCall, other: LossCall, predicted: int) -> bool:
    return torch.equal(call.operands[predicted], other.operands[predicted])


def _known_site(
    seen: Evidence, loss: LossSite, call: LossCall, origin: Origin, paths: frozenset[Path]
) -> Site | None:
    given, labels = call.operands[loss.predicted], call.labels(1 - loss.predicted)
    twins = (p for p, t in seen.fields(paths) if _same_values(t, labels))
    twin = next((partial(batches.at, path=path) for path in twins), None)
    known: dict[str, Any] = {"loss": loss, "task": seen.hints.task or call.task, "field": twin}
    if not origin.ends and origin.feeds and origin.feeds[0].call and seen.hints.head is None:
        features = seen.output(*origin.feeds, len(given) if given.ndim else 1)
        fits = _per_row(given, len(seen.read(features)))
        return Site(features, predictions=loss, **known) if fits else None

    for visit in seen.heads(origin):
        site = replace(at_head(seen, visit, labels), **known)
        assert site.head is not None
        output = seen.read(site.head)
        rows, width = len(output), output.shape[-1]
        if not seen.has_positions(site.head):
            if _per_row(given, rows):
                # The plain binary cross-entropy takes probabilities, which are never direct.
                direct = origin.direct and call.function is not F.binary_cross_entropy
                return site if direct else replace(site, predictions=loss)
            if given.numel() == len(given) * width and len(given):
                return _selecting(seen, site, origin)
        elif _per_row(given, rows) and given.numel() == rows * width:
            return _pooled_after(seen, replace(site, predictions=loss))
        else:
            same = given.squeeze().shape == site.head.whole(seen.lineage).squeeze().shape
            unmoved = width == 1 or origin.axis == seen.origin_of(site.head).axis
            if same and unmoved and not origin.direct and site.head.folded_like is None:
                site = replace(site, predictions=loss)
            # Labels that are flattened or masked for the loss have lost their places.
            own = twin is None and _keeps_places(labels, site, seen)
            fields = [None] if own else [twin, *_fields(seen, paths)]
            for field in fields if own else filter(None, fields):
                site = replace(site, field=field, field_first=field is not None)
                if dense := _by_position(seen, site, field(seen.batch) if field else labels):
                    return dense
    return None


def _selecting(seen: Evidence, site: Site, origin: Origin) -> Site:
    """A head of whose rows the loss takes some, perhaps after a layer that mixes them."""
    assert site.head is not None
    head = site.head
    if (
        origin.made_by
        and origin.made_by[0].call
        and not origin.made_by[0].outputs[origin.made_by[1]].direct
    ):
        last = seen.output(*origin.made_by)
        head = last if seen.read(last).shape == seen.read(head).shape else head
    return replace(site, head=head, predictions=head, selects=True)


def _keeps_places(labels: Tensor, site: Site, seen: Evidence) -> bool:
    assert site.head is not None
    output = seen.read(site.head)
    return labels.ndim >= output.ndim - 1 and len(labels) == len(output)


def _same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and bool(
        (first.flatten().to(second.device) == second.flatten()).all()
    )


def _fields(seen: Evidence, paths: frozenset[Path]) -> list[Any]:
    """What reads each tensor of the step's batch that could hold the labels."""
    if seen.hints.field is not None:
        return [seen.hints.field]
    return [partial(batches.at, path=path) for path, _ in seen.fields(paths)]


def _per_row(predictions: Tensor, rows: int) -> bool:
    """Whether these are one prediction a row, and not one a pixel, a token or a pair."""
    if rows == 1:
        return predictions.squeeze().ndim <= 1
    return predictions.shape[:1] == (rows,) and sum(size > 1 for size in predictions.shape) <= 2


def at_head(seen: Evidence, visit: Visit, labels: Tensor) -> Site:
    """The site whose predictions are a layer's output, and whose features are its input."""
    head = seen.output(visit, None, batches.count_rows(seen.batch))
    inputs = seen.fields(frozenset([seen.main_of(visit.given)]))  # type: ignore[list-item]
    path, main = next(inputs, ((), labels))
    output = seen.read(head)
    # A step may flatten images and positions together before its head.
    wide = any(
        t.ndim > 1 and t.numel() == len(output) > len(t) for _, t in seen.fields(seen.scored)
    )
    if output.ndim == 2 and wide and main.ndim and len(output) % len(main) == 0:
        head = replace(head, folded_like=path)
    # The user may name a head of several layers.
    named = (v for v in seen.lineage.visits if v.module is seen.hints.head and v.holds(visit))
    entry = next(named, visit)
    features = replace(head, layer=entry.module, number=entry.number, member=None)
    alike = features.whole(seen.lineage).ndim == head.whole(seen.lineage).ndim
    if not alike:
        axis = 1 if entry.given.axis is None else entry.given.axis
        features = replace(features, width_axis=axis, folded_like=None)
    site = Site(features, head, head)
    if seen.has_positions(head) or not seen.has_positions(features):
        return site
    # A head that pools for itself is unlike a convolution whose kernel covers its input.
    return replace(site, flattened=True) if alike else seen.padded(site, features)


def _pooled_after(seen: Evidence, site: Site) -> Site:
    """A head that runs at every position, of which the step then pools or picks some."""
    assert site.head is not None
    same_grid = seen.read(site.head).shape[:-1] == seen.read(site.features).shape[:-1]
    return replace(site, as_read_at=site.head if same_grid else None)


def _by_position(seen: Evidence, site: Site, labels: Tensor) -> Site | None:
    """The site with positions for rows, if the labels have positions too."""
    assert site.head is not None
    logits = seen.read(site.head)
    if labels.numel() <= len(logits):
        return None
    labels, ignored = positions.on_grid(labels, logits, site.head.width_axis), None  # type: ignore[assignment]
    if labels is not None and labels.shape == (*logits.shape[:-1], 1):
        gradient = pull(seen.total, 1, site.head.whole(seen.lineage))
        idle = ~site.head.read(seen.lineage, seen.batch, gradient).any(-1)
        # A value that is ignored, as a depth of 0 is, pulls at none of its positions.
        if idle.any() and idle[labels[..., 0] == (value := labels[idle].flatten().mode()[0])].all():
            ignored = float(value)
    return seen.padded(replace(site, sampler=positions.Sampler(site.task, ignored)), site.head)


def guesses(seen: Evidence, heads: list[Visit]) -> Iterator[Supervision]:
    """Each head, with the labels and the tasks that could go with it. None is tested yet."""
    for visit in heads:
        origin = next(iter(visit.outputs.values()))
        paths = seen.labels_among(seen.scored, origin)
        yield from _made_in_the_step(seen, visit, origin) if seen.hints.field is None else ()
        for field in _fields(seen, paths):
            with seen.lineage:
                labels = field(seen.batch)
            own = seen.labels_among(seen.lineage.origin(labels).paths, origin)
            for site in _guessed_sites(seen, visit, labels) if labels.ndim else ():
                yield Supervision(replace(site, field=field, field_first=True), origin, own)


def _made_in_the_step(seen: Evidence, visit: Visit, origin: Origin) -> Iterator[Supervision]:
    """Guesses whose labels are no field as it came: mixed, renumbered, rescaled or parsed."""
    lineage = seen.lineage
    for index, path, ends in lineage.meetings:
        function, arguments = lineage.operations[index]
        labels = batches.at(arguments, path)
        given = lineage.origin(labels).paths
        paths = seen.labels_among(given, origin)
        if visit not in ends or not labels.ndim or (given and not paths):
            continue
        if any(_same_values(field, labels) for _, field in seen.fields(paths)):
            continue
        kind, head = (labels.ndim, labels.is_floating_point()), seen.output(visit)
        operand = Operand(head, function, path, kind, 0)
        operand = replace(operand, number=len(operand.earlier(lineage, index)))
        for as_classes in (True, False):
            values = operand.read(lineage, CrossEntropy() if as_classes else None)
            for site in _guessed_sites(seen, visit, values):
                if site.sampler is None and isinstance(site.task, CrossEntropy) == as_classes:
                    yield Supervision(
                        replace(site, operand=operand), origin, paths, traced=bool(given)
                    )


def _guessed_sites(seen: Evidence, visit: Visit, labels: Tensor) -> Iterator[Site]:
    site = at_head(seen, visit, labels)
    assert site.head is not None
    output = seen.read(site.head)
    rows, width = len(output), output.shape[-1]
    positional = seen.has_positions(site.head)
    if (
        positional
        and (dense := positions.on_grid(labels, output, site.head.width_axis)) is not None
    ):
        for task in _tasks(seen, dense.flatten(0, -2), width, masks=True):
            yield from filter(None, [_by_position(seen, replace(site, task=task), labels)])
    if len(labels) != rows:
        return
    if positional:
        if (pooled := _pooled_output(seen, visit, (rows, width))) is None:
            return
        site = _pooled_after(seen, replace(site, predictions=pooled))
    yield from (replace(site, task=task) for task in _tasks(seen, labels, width))


def _tasks(seen: Evidence, labels: Tensor, width: int, masks: bool = False) -> list[LabelLoss]:
    fitting = list(user_loss.tasks_that_fit(labels, width))
    # A map with one value above 0 is a mask, however that is coded, and 255 may mark the unknown.
    if (
        masks
        and labels.shape[1:] == (width,)
        and variety(labels[(labels > 0) & (labels < 255)]) <= 1
    ):
        fitting = [task for task in fitting if isinstance(task, CrossEntropy)]
        fitting.append(BinaryCrossEntropy())
    named = seen.hints.task
    if named is None or not fitting:
        return fitting
    return [named] if isinstance(named, CrossEntropy) or labels[0].numel() == width else []


def _pooled_output(seen: Evidence, head: Visit, shape: tuple[int, int]) -> Tap | None:
    """The first module's output that holds a head's predictions, one for each row."""
    for visit in sorted(seen.lineage.visits, key=lambda visit: visit.end):
        for path, origin in visit.outputs.items() if visit.call else ():
            if head in origin.ends and batches.at(visit.call.result, path).shape == shape:  # type: ignore[union-attr]
                return Tap(visit.module, visit.number, path)
    return None
