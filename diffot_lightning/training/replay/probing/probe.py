"""The first step: follow it, guess how it is wired, and test each guess."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import Roles, shape_of
from diffot_lightning.training.base.patching import around, kept_randomness
from diffot_lightning.training.replay.hints import Hints, path_of
from diffot_lightning.training.replay.isolation import isolated
from diffot_lightning.training.replay.junction import Junction
from diffot_lightning.training.replay.norms import norms_in, untracked
from diffot_lightning.training.replay.passes import Passes, Run
from diffot_lightning.training.replay.probing.arrangement import Arrangement
from diffot_lightning.training.replay.probing.discovery import Discovery
from diffot_lightning.training.replay.probing.evidence import Evidence
from diffot_lightning.training.replay.probing.inputs import (
    Experiment,
    Observation,
    Proven,
    find_roles,
)
from diffot_lightning.training.replay.probing.lineage import Lineage, Visit
from diffot_lightning.training.replay.probing.proof import Trial
from diffot_lightning.training.replay.stage import Stage, Step, loss_of
from diffot_lightning.training.replay.trace import Trace
from diffot_lightning.training.replay.wiring import Wiring


@dataclass(frozen=True)
class Findings:
    """What a probe found, and the experiment that can go on testing it."""

    passes: Passes
    roles: Roles
    experiment: Experiment


class Probe:
    """One attempt, on one batch. Enter ``lineage`` while the hooks run, then call :meth:`follow`.

    Parameters
    ----------
    stage, hints
        Where the user's code runs, and what they said of it.
    loaded
        The batch, before any hook has seen it.
    forward
        As the callback takes it.
    """

    def __init__(self, stage: Stage, hints: Hints, loaded: Any, forward: str) -> None:
        self.stage, self.hints, self.forward = stage, hints, forward
        self.loaded = batches.cloned(loaded)
        self._norms = norms_in(stage.module)
        self.lineage = Lineage(stage.module, loaded, [*hints.layers, *self._norms])

    def follow(self, step: Step, batch: Any, *, arranged: bool) -> tuple[Run, bool]:
        """Follow a run of the step. Return it, and whether it was the real one.

        If the real run is to be ``arranged`` as later ones are, a throwaway run comes first.
        """
        lazy = any(map(nn.parameter.is_lazy, self.stage.module.parameters()))
        if arranged and not (lazy or self.stage.target_forward):
            return self.throwaway(step, batch), False
        untouched = batches.shallow(batch)
        with self.lineage.following():
            output = step(batch)
        return Run(untouched, self.lineage, output), True

    def throwaway(self, step: Step, batch: Any) -> Run:
        """Follow a run of the step that leaves no trace."""
        with self.lineage:
            batch = batches.cloned(batch)
        untouched = batches.shallow(batch)
        with self.unseen(), isolated(self.stage.roots), self.lineage.following():
            return Run(untouched, self.lineage, step(batch))

    def examine(self, step: Step, run: Run, sample: Callable[[int, int], Any]) -> Findings | None:
        """What a followed run shows, or None if it skipped its batch.

        ``sample`` is as :class:`Discovery` takes it.
        """
        total = loss_of(run.output)
        if total is None or not total.any() or not total.isfinite().all():
            return None
        seen = Evidence(self.lineage, self.hints, self.loaded, run.batch, total)
        rerun = None if self.stage.target_forward else partial(self._rerun, step)
        discovery = Discovery(seen, rerun, sample)
        for trust_opaque in (True, False):
            wiring, labels, traced = discovery.find(trust_opaque)
            visits = [seen.visit_of(tap) for site in wiring.sites for tap in site.taps]
            _refuse_reentry(self.lineage, visits)
            observe = partial(self._observe, step, wiring)
            experiment = Experiment(self.loaded, batches.count_rows(self.loaded), observe)
            end = max(visit.end for visit in visits)
            roles = find_roles(experiment, _proven(seen, wiring, labels, end))
            # Labels that no field gives came out of thin air.
            if traced or roles.labels:
                break
        roles = replace(roles, stacked=_stacks_inputs(seen, wiring, roles))
        arrangement = Arrangement(self.stage, seen, wiring, self.forward, end)
        passes = arrangement.passes(partial(self._inputs_of, step))
        return Findings(passes, roles, experiment)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Run something with the same random draws each time, and no change to batch norm."""
        with kept_randomness(self.stage.device), untracked(self._norms):
            yield

    def _inputs_of(self, step: Step, module: nn.Module) -> Any:
        meeting = Junction(module, self.stage.device, Trace())
        with self.unseen():
            self.stage.replay(step, self.stage.prepare(self.loaded), meeting.collecting(Trace()))
        return meeting.seats[0].inputs

    def _observe(self, step: Step, wiring: Wiring, loaded: Any) -> Observation:
        def enough(trace: Trace) -> bool:
            return self.stage.target_forward is None and all(s.scored(trace) for s in wiring.sites)

        trace = Trace(enough)
        with self.unseen():
            prepared = self.stage.prepare(loaded)
            self.stage.replay(step, prepared, trace.watching(wiring.watched))
        outputs, labels = [], []
        for site in wiring.sites:
            taps = (tap for tap in (site.features, site.head) if tap and tap.ready(trace))
            outputs += [tap.whole(trace).detach() for tap in taps]
            calls = site.loss.calls(trace) if site.loss else []
            labels += [call.labels(1 - site.loss.predicted) for call in calls if site.loss]
            labels += [site.field(prepared.batch)] if site.field else []
            labels += site.operand.earlier(trace)[site.operand.number :][:1] if site.operand else []
        return Observation(outputs, labels)

    def _rerun(
        self, step: Step, watched: list[Any], heads: dict[nn.Module, Any], loaded: Any
    ) -> Trial:
        def replacing(head: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            def value(_: Path, output: Tensor) -> Tensor:
                # A mean over many positions has a gradient too small for half precision.
                mixed = torch.is_autocast_enabled(output.device.type)
                blank = torch.zeros_like(at_least_float32(output) if mixed else output)
                return blank.add_(heads[head]).requires_grad_().clone()

            return batches.mapped(forward(*args, **kwargs), value)

        trace = Trace()
        with self.unseen():
            prepared = self.stage.prepare(self.loaded if loaded is None else loaded)
            inside = [*(around(head, replacing) for head in heads), trace.watching(watched)]
            total = loss_of(self.stage.replay(step, prepared, *inside))
        return Trial(trace, prepared.batch, torch.zeros(()) if total is None else total)


def _proven(seen: Evidence, wiring: Wiring, labels: frozenset[Path], end: int) -> Proven:
    lineage, read, scored = seen.lineage, set[Path](), set(seen.scored)
    for site in wiring.sites:
        origins = [seen.origin_of(tap) for tap in site.taps if tap is not site.padded_by]
        if site.loss is not None and site.predictions is site.loss:
            call = site.loss.calls(lineage)[0]
            origins.append(lineage.origin(call.operands[site.loss.predicted]))
        if site.padding is not None and site.padded_by is None:
            origins.append(lineage.origin(batches.at(seen.batch, site.padding.path)))
        for origin in origins:
            read |= origin.paths
            scored -= origin.raw  # such as a mask that pools the logits
    given = [origin.paths for pair in lineage.loss_origins for origin in pair if not origin.learned]
    escaped = frozenset(path for path, time in lineage.escaped.items() if time < end)
    sole = frozenset().union(*(paths for paths in given if len(paths) == 1))
    return Proven(frozenset(read), escaped, frozenset(scored).union(*given), labels, sole)


def _stacks_inputs(seen: Evidence, wiring: Wiring, roles: Roles) -> bool:
    """Whether each input gives rows of its own, as two views of an image do and a pair does not."""
    lengths = [shape_of(batches.at(seen.loaded, path))[:1] for path in roles.inputs]
    return sum(map(sum, lengths)) == sum(len(seen.read(site.features)) for site in wiring.sites)


def _refuse_reentry(lineage: Lineage, visits: list[Visit]) -> None:
    for visit in visits:
        if visit.in_reentrant_checkpoint:
            raise RuntimeError(
                f"{path_of(lineage.root, visit.module)!r} runs inside a reentrant checkpoint, "
                "where its tensors have no gradient. Checkpoint with use_reentrant=False, or name "
                "a layer outside it with features=."
            )
