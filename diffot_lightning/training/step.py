"""One training step with the alignment added, from top to bottom."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from diffot_lightning.training.loss import Alignment, AlignmentLoss
from diffot_lightning.training.progress import Progress
from diffot_lightning.training.replay.passes import Guests, Passes, Reading, Readings
from diffot_lightning.training.replay.stage import Step
from diffot_lightning.training.target.supply import Supply

#: A labelled target row's weight in the user's loss, beside a source row's. The same few come round
#: at every step, and at full weight would be learnt by heart.
_KNOWN_WEIGHT = 0.5


@dataclass(frozen=True)
class Drawn:
    """The batches that go with one training batch, and the memories from before it.

    A batch may run the step many times, as under LBFGS, and each run must see the same.
    """

    guests: Guests
    memories: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What the step should return, and what it found on the way."""

    output: Any
    readings: Readings | None = None
    alignments: dict[str, Alignment] = field(default_factory=dict)


def draw(supply: Supply, progress: Progress, rank: int) -> Drawn:
    """Move each target on by one batch."""
    targets, labelled, memories, places = {}, None, {}, list[int]()
    for name in supply.feeds:
        own = progress.of(name)
        targets[name], own.position = supply.draw(name, progress.seed, own.position)
        memories[name] = own.memory
        places += vars(own.position).values()
    if supply.labelled is not None:
        labelled, progress.labelled = supply.draw(None, progress.seed, progress.labelled)
    return Drawn(Guests(targets, labelled, hash((progress.seed, rank, *places)) % 2**62), memories)


def aligned_step(
    step: Step,
    batch: Any,
    drawn: Drawn,
    passes: Passes,
    losses: dict[str, AlignmentLoss],
    weight: float,
) -> Outcome:
    """Run the user's step and the targets, and add the alignment. At weight 0, only rehearse."""
    output, readings = passes.run(step, batch, drawn.guests, rehearse=not weight)
    if readings is None:
        return Outcome(output)

    source, labelled, alignments = readings.source, readings.labelled, {}
    own: Any = source.loss
    total = own
    few = None if labelled is None else labelled.rows
    known = None if few is None else (few.features, few.labels, few.predictions)
    for name, target in readings.targets.items():
        alignment = losses[name].align(
            source.rows.features,
            source.rows.labels,
            target.features,
            target.predictions,
            source_logits=source.rows.predictions,
            task=passes.wiring.task,
            recent=drawn.memories[name],
            known=known,
        )
        # The default loss is in the units of the task's. A published one has its own weights.
        scale = source.scale if losses[name].relative else 1.0
        total = _plus(total, alignment.loss, scale * weight / len(losses))
        if (gap := readings.gaps[name]) is not None:
            # A gap of 1 doubles the step's own loss, whatever its units.
            total = _plus(total, gap * own.detach().abs(), weight / len(losses))
        alignments[name] = alignment.detach()
    if labelled is not None and labelled.loss is not None:
        total = _plus(total, labelled.loss, _share(labelled, source, passes) * weight)

    if weight:
        output = {**output, "loss": total} if isinstance(output, Mapping) else total
    return Outcome(output, readings, alignments)


def _plus(total: Tensor, term: Tensor, factor: Tensor | float) -> Tensor:
    """``total + factor * term``, in one launch where the factor is a number."""
    return total + factor * term if isinstance(factor, Tensor) else total.add(term, alpha=factor)


def _share(labelled: Reading, source: Reading, passes: Passes) -> Any:
    """How much the labelled rows' loss counts, going by their share of the rows with labels."""
    own, others = len(labelled.rows.features), len(source.rows.features)
    share = _KNOWN_WEIGHT * own / max(own + others, 1)
    if passes.wiring.task is None:
        return share
    # A loss that sums over rows has another scale on a batch of another size.
    return share * source.scale / (labelled.scale + (labelled.scale == 0))
