"""Running the user's step on the source, and replaying it on the target."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.patching import kept_randomness
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.junction import Junction
from diffot_lightning.training.replay.moments import Moments
from diffot_lightning.training.replay.norms import Norms, untracked
from diffot_lightning.training.replay.positions import Rows
from diffot_lightning.training.replay.screen import Screen
from diffot_lightning.training.replay.stage import Prepared, Stage, Step, loss_of
from diffot_lightning.training.replay.trace import Trace
from diffot_lightning.training.replay.wiring import Wiring


@dataclass(frozen=True)
class Guests:
    """The loaded batches that go with a source batch, and the seed of any sample of positions."""

    targets: dict[str, Any]
    #: Of the labelled target, which alone is run as far as the step's loss.
    labelled: Any
    seed: int


@dataclass(frozen=True)
class Reading:
    """The rows of a batch with labels, the step's loss on it, and the scale of that loss."""

    rows: Rows
    loss: Tensor | None = None
    scale: Any = 0.0


@dataclass(frozen=True)
class Readings:
    """What the alignment needs from one step."""

    source: Reading
    targets: dict[str, Rows]
    labelled: Reading | None
    #: How far each target's first statistics are from the source's, where they are to be matched.
    gaps: dict[str, Tensor | None]


@dataclass(frozen=True)
class Run:
    """A run of the step on the source: its batch as it came, its trace and what it returned."""

    batch: Any
    trace: Trace
    output: Any


@dataclass
class Passes:
    """Runs both domains through one module for the length of a fit.

    Attributes
    ----------
    stage, wiring, norms
        Where the user's code runs, how to read a run, and what batch norm does.
    entries
        The layers that the inputs reach first.
    junction
        The module that all batches can share a call of, if there is one.
    nothing
        No rows, for a batch that the step skips. Every rank must still take part in the plan.
    matched
        The batch norm at which the domains' statistics are drawn together, if there is one.
    """

    stage: Stage
    wiring: Wiring
    norms: Norms
    entries: list[nn.Module]
    junction: nn.Module | None
    nothing: Rows
    matched: nn.Module | None

    def run(
        self, step: Step, source: Any, guests: Guests, *, rehearse: bool
    ) -> tuple[Any, Readings | None]:
        """Return the step's own output, and the readings unless it gave no loss.

        ``source`` is a batch, or a :class:`Run` that the probe has already made. A rehearsal
        leaves the guests no trace, not even on batch norm or on the random draws.
        """
        screen, junction = Screen(self.entries), None
        moments = Moments(self.matched if self.matched and self.matched.training else None)
        loaded, traces = [*guests.targets.values()], [Trace(self._enough) for _ in guests.targets]
        if guests.labelled is not None:
            loaded, traces = [*loaded, guests.labelled], [*traces, Trace()]
        with kept_randomness(self.stage.device) if rehearse else nullcontext():
            prepared = [self.stage.prepare(batch) for batch in loaded]

        if not isinstance(source, Run):
            trace = Trace()
            if self.junction is not None and not rehearse:
                junction = Junction(self.junction, self.stage.device, trace)
                for batch, theirs in zip(prepared, traces, strict=True):
                    self.stage.replay(step, batch, screen.applied(), junction.collecting(theirs))
            untouched = batches.shallow(source)
            with (
                self._as_host(trace, junction, screen, rehearse),
                moments.noting(trace, junction),
                trace.watching([*self.wiring.watched, *self.norms.watched]),
            ):
                source = Run(untouched, trace, step(source))
        if loss_of(source.output) is None:
            return source.output, None

        runs = []
        for batch, theirs in zip(prepared, traces, strict=True):
            inside = self._as_guest(source.trace, theirs, junction, rehearse), screen.applied()
            runs.append(self._replay(step, batch, theirs, *inside, moments.noting(theirs)))
        targets = {
            name: screen.marked(self._read_target(run, guests.seed))
            for name, run in zip(guests.targets, runs, strict=False)
        }
        labelled = None if guests.labelled is None else self.read_source(runs[-1], guests.seed + 1)
        gaps = {
            name: moments.gap(source.trace, theirs)
            for name, theirs in zip(guests.targets, traces, strict=False)
        }
        own = self.read_source(source, guests.seed + 2)
        return source.output, Readings(own, targets, labelled, gaps)

    def read_target(self, step: Step, loaded: Any) -> Rows:
        """The rows of a target batch by itself, as the module is now."""
        return self._read_target(
            self._replay(step, self.stage.prepare(loaded), Trace(self._enough))
        )

    def read_source(self, run: Run, seed: int = 0) -> Reading:
        """The reading of a whole run on a batch that has labels."""
        total = loss_of(run.output)
        # A step that skips its batch returns a loss of zero, with or without running the network.
        if total is None or not (self.wiring.scores(run.trace) or total.any()):
            return Reading(self.nothing, total)
        if (rows := self.wiring.read(run.trace, run.batch, total, seed)) is None:
            raise RuntimeError(
                "This step did not run the head, or did not call the loss function that the first "
                "step did. Name a layer that runs at every step with features=, or the labels with "
                "labels=. If its code was compiled before this fit, call torch._dynamo.reset()."
            )
        return Reading(rows, total, self.wiring.scale(run.trace, total))

    def describe(self) -> str:
        """What was found, for the user to check."""
        parts = [self.wiring.describe(self.stage.module)]
        if self.junction is not None:
            name = path_of(self.stage.module, self.junction) or "forward"
            parts.append(f"both domains share one call of {name!r}")
        if self.norms.active:
            whose = "the source's" if self.norms.statistics == "source" else self.norms.statistics
            parts.append(f"batch norm uses {whose} statistics")
        return "; ".join(parts)

    @contextmanager
    def _as_host(
        self, trace: Trace, junction: Junction | None, screen: Screen, rehearse: bool
    ) -> Iterator[None]:
        with ExitStack() as stack:
            if self.wiring.differentiates:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if not rehearse:
                shares = junction.shares if junction else []
                stack.enter_context(self.norms.for_source(trace, shares))
            if junction is not None:
                stack.enter_context(screen.applied(junction.shares))
                stack.enter_context(junction.joining())
            yield

    @contextmanager
    def _as_guest(
        self, source: Trace, own: Trace, junction: Junction | None, rehearse: bool
    ) -> Iterator[None]:
        with ExitStack() as stack:
            if rehearse:
                stack.enter_context(kept_randomness(self.stage.device))
                stack.enter_context(untracked([*self.norms.layers, *self.norms.others]))
            elif junction is not None and (seat := junction.seat_of(own)) is not None:
                stack.enter_context(junction.resuming(seat))
                stack.enter_context(self.norms.for_target(source, own, joined=True))
            else:
                if junction is not None and self.norms.statistics == "joint" and self.norms.active:
                    warnings.warn(
                        "A target batch differs in shape from the source's, so the two could not "
                        "share batch norm's statistics as a joined batch.",
                        stacklevel=2,
                    )
                stack.enter_context(self.norms.for_target(source, own, joined=False))
            yield

    def _replay(self, step: Step, prepared: Prepared, trace: Trace, *inside: Any) -> Run:
        output = None
        if trace.enough is None or not self.wiring.complete(trace):
            output = self.stage.replay(step, prepared, *inside, trace.watching(self.wiring.watched))
        return Run(prepared.batch, trace, output)

    def _enough(self, trace: Trace) -> bool:
        return self.stage.target_forward is None and self.wiring.complete(trace)

    def _read_target(self, run: Run, seed: int = 0) -> Rows:
        if self.stage.target_forward is not None:
            return self.wiring.read_returned(run.trace, run.batch, run.output, seed)
        return self.wiring.read(run.trace, run.batch, None, seed) or self.nothing
