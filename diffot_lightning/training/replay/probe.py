"""The first step: follow it, guess how it is wired, and test each guess."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning import _torch
from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import Roles
from diffot_lightning.training.base.patching import around, kept_randomness, shadowed
from diffot_lightning.training.replay import junction
from diffot_lightning.training.replay.discovery import Discovery
from diffot_lightning.training.replay.evidence import Evidence
from diffot_lightning.training.replay.hints import Hints, path_of
from diffot_lightning.training.replay.inputs import Experiment, Observation, find_roles
from diffot_lightning.training.replay.isolation import isolated
from diffot_lightning.training.replay.lineage import Lineage, Visit
from diffot_lightning.training.replay.norms import Norms, norms_in, tracks_statistics, untracked
from diffot_lightning.training.replay.passes import Passes, Run
from diffot_lightning.training.replay.stage import Stage, Step, loss_of
from diffot_lightning.training.replay.trace import Trace
from diffot_lightning.training.replay.user_loss import one_class_a_row
from diffot_lightning.training.replay.wiring import Wiring

#: How many modules are tried as the junction. Each try runs it three times, on five rows.
_TRIES = 3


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

    def follow(self, step: Step, batch: Any, *, rehearse: bool) -> tuple[Run, bool]:
        """Follow a run of the step. Return it, and whether it was the real one.

        Batch norm must be arranged before the real run, which a throwaway one then precedes.
        """
        lazy = any(map(nn.parameter.is_lazy, self.stage.module.parameters()))
        arranged = self.forward != "separate" and any(map(tracks_statistics, self._norms))
        if arranged and not (rehearse or lazy or self.stage.target_forward):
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

    def examine(self, step: Step, run: Run, sample: Callable[[], Any]) -> Findings | None:
        """What a followed run shows, or None if it skipped its batch.

        ``sample`` gives a larger loaded batch of the source, or None.
        """
        total = loss_of(run.output)
        if total is None or not total.any() or not total.isfinite().all():
            return None
        seen = Evidence(self.lineage, self.hints, self.loaded, run.batch, total)
        rerun = None if self.stage.target_forward else partial(self._rerun, step)
        discovery = Discovery(seen, rerun, partial(_one_class_always, cache(sample)))
        for trust_opaque in (True, False):
            wiring, labels = discovery.find(trust_opaque)
            visits = [seen.visit_of(tap) for site in wiring.sites for tap in site.taps]
            _refuse_reentry(self.lineage, visits)
            observe = partial(self._observe, step, wiring)
            experiment = Experiment(self.loaded, batches.count_rows(self.loaded), observe)
            roles = find_roles(experiment, *_paths(seen, wiring), labels)
            # Labels that no field gives came out of thin air.
            if roles.labels or wiring.task is None or self.hints.field or _is_traced(seen, wiring):
                break
        end = max(visit.end for visit in visits)
        return Findings(self._passes(step, seen, wiring, end), roles, experiment)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Run something with the same random draws each time, and no change to batch norm."""
        with kept_randomness(self.stage.device), untracked(self._norms):
            yield

    def _observe(self, step: Step, wiring: Wiring, loaded: Any) -> Observation:
        def enough(trace: Trace) -> bool:
            scored = all(site.loss is None or site.loss.ready(trace) for site in wiring.sites)
            return self.stage.target_forward is None and scored and wiring.complete(trace)

        trace = Trace(enough)
        with self.unseen():
            prepared = self.stage.prepare(loaded)
            self.stage.replay(step, prepared, trace.watching(wiring.layers))
        outputs, labels = [], []
        for site in wiring.sites:
            taps = (tap for tap in (site.features, site.head) if tap and tap.ready(trace))
            outputs += [tap.whole(trace).detach() for tap in taps]
            calls = site.loss.calls(trace) if site.loss else []
            labels += [call.labels(1 - site.loss.predicted) for call in calls if site.loss]
            labels += [site.field(prepared.batch)] if site.field else []
        return Observation(outputs, labels)

    def _rerun(
        self, step: Step, layers: list[nn.Module], heads: dict[nn.Module, Any]
    ) -> tuple[Trace, Any, Tensor]:
        def replacing(head: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            def value(_: Path, output: Tensor) -> Tensor:
                # A mean over many positions has a gradient too small for half precision.
                mixed = torch.is_autocast_enabled(output.device.type)
                blank = torch.zeros_like(at_least_float32(output) if mixed else output)
                return blank.add_(heads[head]).requires_grad_().clone()

            return batches.mapped(forward(*args, **kwargs), value)

        trace = Trace()
        with self.unseen():
            prepared = self.stage.prepare(self.loaded)
            inside = [*(around(head, replacing) for head in heads), trace.watching(layers)]
            total = loss_of(self.stage.replay(step, prepared, *inside))
        return trace, prepared.batch, torch.zeros(()) if total is None else total

    def _passes(self, step: Step, seen: Evidence, wiring: Wiring, end: int) -> Passes:
        early = [visit for visit in self.lineage.visits if visit.start < end]
        normed = [visit for visit in early if isinstance(visit.module, _torch.BatchNorm)]
        layers = list(dict.fromkeys(visit.module for visit in normed))
        others = [norm for norm in self._norms if norm not in layers]
        norms = Norms(layers, others, shared=self.forward != "separate")
        stuck = [
            v.module for v in normed if v.in_checkpoint or isinstance(v.module, nn.SyncBatchNorm)
        ]
        entries = [
            visit.module
            for visit in early
            if (visit.weighs or visit in normed)
            and not (visit.given.depth or visit.in_checkpoint)
            and (visit in normed or sum(map(visit.holds, early)) == 1)
        ]
        rows = wiring.read(self.lineage, seen.batch, seen.total, 0)
        assert rows is not None
        joined_at = None
        if self.stage.target_forward is None and (norms.shared or not stuck):
            training = [visit for visit in normed if visit.module.training] or normed
            joined_at = self._find_junction(step, end, training if norms.shared else [], early)
        if joined_at is None and self.forward == "joint":
            raise RuntimeError(
                "forward='joint' needs one submodule that holds every batch norm, runs outside "
                "any checkpoint and does nothing but map rows to rows. Pass forward='auto'."
            )
        return Passes(
            *(self.stage, wiring, norms, list(dict.fromkeys(entries)), joined_at),
            *(next(iter(stuck), None), rows.emptied(), self.forward == "joint"),
        )

    def _find_junction(
        self, step: Step, end: int, norms: list[Visit], early: list[Visit]
    ) -> nn.Module | None:
        # Whether batches fit together may differ by rank, and sharded ranks must call alike.
        sharded = any(_torch.is_sharded(visit.module) for visit in early)
        if sharded and not norms and self.forward != "joint":
            return None
        # Whatever comes before the junction is replayed twice, so it had better be no layer.
        needed = norms or [visit for visit in early if visit.weighs][:1]
        roots, device = self.stage.roots, self.stage.device
        for visit in junction.candidates(self.lineage, end, needed)[:_TRIES]:
            meeting = junction.Junction(visit.module, device, Trace())
            with self.unseen():
                self.stage.replay(
                    step, self.stage.prepare(self.loaded), meeting.collecting(Trace())
                )
            inputs = meeting.seats[0].inputs
            if junction.maps_rows_to_rows(visit.module, inputs, roots, device, self._frozen_norms):
                return visit.module
        return None

    @contextmanager
    def _frozen_norms(self) -> Iterator[None]:
        with ExitStack() as stack:
            for norm in self._norms:
                stack.enter_context(shadowed(norm, "training", False))
            yield


def _paths(seen: Evidence, wiring: Wiring) -> tuple[frozenset[Path], frozenset[Path]]:
    """The loaded tensors that the network reads, and those that it is scored against."""
    lineage, read, scored = seen.lineage, set[Path](), set(seen.scored)
    for site in wiring.sites:
        origins = [seen.origin_of(tap) for tap in site.taps if tap is not site.padded_by]
        if site.loss is not None and site.predictions is site.loss:
            origins.append(
                lineage.origin(site.loss.calls(lineage)[0].operands[site.loss.predicted])
            )
        if site.padding is not None and site.padded_by is None:
            origins.append(lineage.origin(batches.at(seen.batch, site.padding.path)))
        for origin in origins:
            read |= origin.paths
            scored -= origin.raw  # such as a mask that pools the logits
    for origins in lineage.loss_origins:  # type: ignore[assignment]
        scored.update(path for origin in origins if not origin.learned for path in origin.paths)
    return frozenset(read), frozenset(scored)


def _is_traced(seen: Evidence, wiring: Wiring) -> bool:
    loss = wiring.sites[0].loss
    call = loss and loss.calls(seen.lineage)[0]
    return (
        not loss or not call or bool(seen.lineage.origin(call.operands[1 - loss.predicted]).paths)
    )


def _one_class_always(sample: Callable[[], Any], labels: frozenset[Path]) -> bool:
    """Whether loaded labels that spell classes out do so in a larger sample too."""
    values = (batches.at(sample(), path) for path in labels)
    wide = [v for v in values if isinstance(v, Tensor) and v.ndim == 2 and v.shape[1] > 1]
    return all(map(one_class_a_row, wide))


def _refuse_reentry(lineage: Lineage, visits: list[Visit]) -> None:
    for visit in visits:
        if visit.in_reentrant_checkpoint:
            raise RuntimeError(
                f"{path_of(lineage.root, visit.module)!r} runs inside a reentrant checkpoint, "
                "where its tensors have no gradient. Checkpoint with use_reentrant=False, or name "
                "a layer outside it with features=."
            )
