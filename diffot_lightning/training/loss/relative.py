"""One step of the default loss. The book's chapter on the default explains and measures it.

A rank pairs its own rows, going by the memory as the last step left it. One all-reduce then adds
up the loss's sums and brings every rank's rows to the memory. Nothing is read back from the device,
and no shape depends on a value.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffot_lightning._tensors import full_precision, known_true
from diffot_lightning.geometry.recall import Voters, as_votes, walked
from diffot_lightning.solvers import Plan
from diffot_lightning.training.loss.coupling import TINY, Coupling, View
from diffot_lightning.training.loss.domains import Domains, all_finite
from diffot_lightning.training.loss.gather import Pool
from diffot_lightning.training.loss.gauges import Gauges
from diffot_lightning.training.loss.memory import Memory, Recent, seats
from diffot_lightning.training.loss.outcome import METRICS, Alignment
from diffot_lightning.training.loss.recipe import Recipe
from diffot_lightning.training.loss.terms import KNOWN_MASS, Pairs, Sums

#: The most target rows that one step brings to the memory, from all ranks together.
_INTAKE = 512
#: How many remembered rows a labelled target row counts as, when it is a neighbour.
_KNOWN_VOTES = 8.0
#: `AlignmentLoss`'s default weights, at which each term has its coupling's own.
FEATURE_WEIGHT, LABEL_WEIGHT = 8.0, 0.5


@dataclass(frozen=True)
class Inputs:
    """One rank's rows, the source's predictions, and labelled target rows as a second source."""

    batch: Domains
    predictions: Tensor | None = None
    known: Domains | None = None

    def made_sound(self) -> tuple["Inputs", Tensor]:
        """These inputs, or zeros that pass no gradient if any is not finite, and which it is.

        The source's predictions only reach the gauges, which such a step leaves as they were.
        """
        batch, predictions, known = self.batch, self.predictions, self.known
        others = [] if predictions is None else [predictions]
        others += [] if known is None else [known.source, known.labels]
        finite = all_finite([*batch.matrices, *others])
        if known_true(finite):
            return self, ~finite
        spoilt = ~finite
        batch = batch.holding(*(matrix.masked_fill(spoilt, 0) for matrix in batch.matrices))
        if known is not None:
            source, labels = (t.masked_fill(spoilt, 0) for t in (known.source, known.labels))
            known = replace(known, source=source, labels=labels)
        return Inputs(batch, predictions, known), spoilt


@dataclass
class Relative:
    """Nothing here depends on the features' scale or offset, or on the labels' unit."""

    recipe: Recipe
    couple: Callable[[Domains], Coupling]
    feature_weight: float
    label_weight: float
    pool: Pool

    def align(self, inputs: Inputs, recent: Recent | None) -> Alignment:
        inputs, spoilt = inputs.made_sound()
        batch, coupling = inputs.batch, self.couple(inputs.batch)
        memory = self._recalled(recent, coupling, spoilt)
        view, gauges = View.of(memory), Gauges(*memory.gauges.unbind())

        known = [] if inputs.known is None else [inputs.known.source]
        rows = torch.cat([batch.source, *known, batch.target]) - view.centre
        target, guesses, places = self._walk(inputs, coupling, view, rows.detach(), gauges.spread)
        pairing = coupling.pair(view, guesses, memory.potential, gauges.misfit)
        errors = coupling.errors(view, inputs.predictions)
        # Even a gradient of zeros would be as large as a segmenter's whole map of features.
        rows = rows if self.feature_weight else rows.detach()
        pairs = Pairs.of(rows, [*places, pairing.plan], view, errors)
        parts = [*pairs.sums, *coupling.label_sums(view, pairing.plan)]
        pooled, spoilt, after = self._pooled(parts, spoilt, coupling, memory, target, guesses)
        sums, label_sums = Sums(*pooled[: len(pairs.sums)]), pooled[len(pairs.sums) :]

        chance, unit = coupling.scales(view)
        baseline = None if errors is None else chance
        gauges, strength = gauges.after(sums, view, pairing.claimed, baseline, self.recipe)
        strength.masked_fill_(spoilt, 0)
        potential = torch.where(spoilt, memory.potential, pairing.potential)
        latest = torch.where(spoilt, memory.gauges, torch.stack(gauges))
        after = replace(after, potential=potential, gauges=latest)

        of_features, of_source = coupling.weights()
        scale = unit.mul(strength).mul_(of_features * self.feature_weight / FEATURE_WEIGHT)
        features = pairs.feature_term(sums, view.centre, scale, of_source, self.pool.ranks)
        count, weight = sums.target_rows.clamp_min(1), self.label_weight / LABEL_WEIGHT
        labels = strength * coupling.label_term(view, label_sums, count, weight)

        finite, own = ~spoilt, batch.detach()
        values: list[Any] = [strength, 1, coupling.iterations, pairing.residual]
        metrics = dict(zip(METRICS, values, strict=True))
        plan = partial(_row_plan, own, places[0], pairing.plan, finite, metrics)
        terms, ranks = (features.detach(), labels.detach()), self.pool.ranks
        return Alignment(features + labels, *terms, ranks, finite, after, metrics, own, plan)

    def _recalled(self, recent: Recent | None, coupling: Coupling, spoilt: Tensor) -> Memory:
        """The memory to pair by. A first one is made from this batch, in one more all-reduce."""
        batch, (rows, guess, anchors, notes) = coupling.batch, coupling.shapes()
        like, width = batch.source, batch.source.shape[1]
        rings = [(1 + rows, width), (1 + rows, 1 + guess), (anchors, width + 1 + notes)]
        shapes: list[tuple[int, ...]] = [*rings, (2,), (anchors,), (len(Gauges._fields),)]
        if isinstance(recent, Memory) and recent.shapes == shapes:
            return recent.to(like)

        self.pool.check_widths([width, guess, notes], like.device)
        widths = [matrix.shape[1] for matrix in batch.matrices]
        if isinstance(recent, Domains) and [m.shape[1] for m in recent.matrices] == widths:
            older = recent.holding(*(matrix.to(like) for matrix in recent.matrices))
            coupling = self.couple(replace(older, task=batch.task))
        empty = Memory(*(like.new_zeros(shape) for shape in shapes))
        arrivals = coupling.batch.target.detach(), coupling.first_guesses()
        *_, memory = self._pooled([], spoilt, coupling, empty, *arrivals)
        centred = (memory.targets - View.of(memory).centre) * memory.votes[:, :1]
        return replace(memory, targets=centred)

    def _walk(
        self, inputs: Inputs, coupling: Coupling, view: View, rows: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The target's rows, their walked guesses, and the places of the rows that have labels."""
        ends = len(inputs.batch.source), len(rows) - len(inputs.batch.target)
        _, known, target = rows.tensor_split(ends)
        places, landmarks = [coupling.source_places(view)], None
        if inputs.known is not None:
            labels, kept = inputs.known.labels, inputs.known.labelled
            sure = as_votes(coupling.stated(view, labels, known)).mul_(_KNOWN_VOTES)
            own = coupling.places(view, labels, known) * KNOWN_MASS
            sure, own = (t if kept is None else t * kept[:, None] for t in (sure, own))
            places, landmarks = [*places, own], Voters.of(known, sure)
        guesses, asked = coupling.guesses(view, target, spread), coupling.neighbors()
        guesses = walked(target, guesses, view.targets, asked, self.recipe.stay, landmarks)
        return target, guesses, places

    def _pooled(
        self,
        sums: list[Tensor],
        spoilt: Tensor,
        coupling: Coupling,
        memory: Memory,
        target: Tensor,
        guesses: Tensor,
    ) -> tuple[list[Tensor], Tensor, Memory]:
        """The sums of all ranks, whether any was spoilt, and if none the memory with their rows."""
        arrivals = torch.cat([target[:_INTAKE], as_votes(guesses[:_INTAKE])], 1)
        parts = [*((part, None) for part in sums), coupling.contribution(), (arrivals, _INTAKE)]
        (*pooled, new, arrivals), spoilt = self.pool.join(parts, spoilt)
        target, votes = arrivals.masked_fill_(spoilt, 0).tensor_split([target.shape[1]], 1)
        new, (own, theirs) = new.masked_fill_(spoilt, 0), memory.cursors.split(1)
        places, own = seats(memory.targets, own, votes[:, 0])
        anchors, theirs = coupling.anchors_after(memory.anchors, theirs, new)
        after = replace(
            memory,
            targets=memory.targets.index_copy(0, places, target),
            votes=memory.votes.index_copy(0, places, votes),
            anchors=anchors,
            cursors=torch.cat([own, theirs]),
        )
        return pooled, spoilt, after


def _row_plan(
    batch: Domains, source: Tensor, target: Tensor, finite: Tensor, metrics: dict[str, Any]
) -> Plan | None:
    """Share each anchor's part of the plan among this step's source rows that stand for it."""
    source = source if batch.labelled is None else source[batch.labelled]
    if not (len(source) and len(target) and finite):
        return None
    with full_precision(source.device):
        matrix = (source / source.sum(0).clamp_min(TINY)) @ target.T
    matrix.div_(matrix.sum().clamp_min(TINY)).mul_(metrics["mass"])
    return Plan(matrix, metrics["mass"], True, metrics["iterations"], metrics["residual"])
