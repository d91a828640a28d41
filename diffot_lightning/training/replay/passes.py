"""Running the user's step on the source, and replaying it on the target."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from diffot_lightning import _torch
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.patching import (
    Stop,
    kept_attributes,
    kept_buffers,
    kept_randomness,
    shadowed,
)
from diffot_lightning.training.loss.label_losses import LabelLoss
from diffot_lightning.training.replay.discovery import Hints, find, settled
from diffot_lightning.training.replay.lineage import Lineage, Visit
from diffot_lightning.training.replay.norms import (
    Junction,
    SourceStatistics,
    find_junction,
    norm_visits,
    tracks_statistics,
)
from diffot_lightning.training.replay.trace import Trace
from diffot_lightning.training.replay.wiring import Wiring, path_of

#: The user's ``training_step``, with every argument bound but the batch.
Step = Callable[[Any], Any]


@dataclass(frozen=True)
class Readings:
    """What the alignment loss needs from one step."""

    source_features: Tensor
    source_labels: Tensor | None
    source_logits: Tensor | None
    target_features: Tensor
    target_logits: Tensor | None
    task: LabelLoss | None


class Passes:
    """Runs both domains through one module for the length of a fit.

    Parameters
    ----------
    module, hints
        The user's module, and what they said of it.
    forward, target_forward
        As the callback takes them.
    may_join
        Whether ``"auto"`` may let target rows into the source's pass.
    """

    def __init__(
        self,
        module: Any,
        hints: Hints,
        forward: str,
        target_forward: Callable[[Any, Any], Any] | None,
        may_join: bool,
    ) -> None:
        self.module = module
        self.hints = hints
        self.forward = forward
        self.target_forward = target_forward
        self.norms: list[nn.Module] = [
            m for m in module.modules() if isinstance(m, _torch.BatchNorm)
        ]
        self._loggers = [m for m in module.modules() if hasattr(m, "log_dict")]
        self._metrics = [m for m in module.modules() if isinstance(m, Metric)]
        automatic = forward == "auto" and may_join and target_forward is None
        self._probe = forward == "joint" or (automatic and bool(self.norms))
        self._junction: nn.Module | None = None
        self._unshareable: nn.Module | None = None
        self._wiring: Wiring | None = None

    @property
    def ready(self) -> bool:
        """Whether the wiring has been found."""
        return self._wiring is not None

    @property
    def wiring(self) -> Wiring:
        assert self._wiring is not None
        return self._wiring

    def describe(self) -> str:
        """What was found, for the user to check."""
        text = f"DiffusionOT aligns {self.wiring.describe(self.module)}"
        if not any(map(tracks_statistics, self.norms)):
            return f"{text}."
        if self._junction is not None:
            name = path_of(self.module, self._junction) or "forward"
            return f"{text}; both domains share batch norm in one call of {name!r}."
        whose = "each domain's own" if self.forward == "separate" else "the source's"
        return f"{text}; batch norm uses {whose} statistics."

    def running_statistics(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that this step's batch norms will update, with a copy of it."""
        norms = filter(tracks_statistics, self.norms)
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        return [(buffer, buffer.clone()) for buffer in buffers if not nn.parameter.is_lazy(buffer)]

    def run(
        self, step: Step, batch: Any, target: Callable[[], Any], *, rehearse: bool = False
    ) -> tuple[Any, Readings | None]:
        """Return the step's own output, and the readings unless it returned no loss.

        ``target`` makes the target batch. A rehearsal leaves the target no trace on the module.
        """
        untouched, first = batches.shallow(batch), not self.ready
        if first and self._probe:
            self._find_by_probing(step, batch)
        sharing = self.forward != "separate" or rehearse
        norms = [norm for norm in self.norms if sharing and tracks_statistics(norm)]
        source, replay, junction = Trace(), Trace(self._has_enough), None

        if not self.ready:
            output, source = self._find_by_running(step, batch, norms)
        else:
            if self._junction is not None and not rehearse and (norms or self.forward == "joint"):
                junction = Junction(self._junction, self.module.device, source, replay)
                with junction.collecting():
                    self._replay(step, batches.cloned(target()))
            joining = junction.joining() if junction else nullcontext()
            with joining, source.watching([*self.wiring.layers, *norms]):
                output = step(batch)
        if (loss := loss_of(output)) is None:
            return output, None

        features, logits = self.wiring.read_features(source), None
        labels, task = self.wiring.read_labels(source, untouched, loss, len(features))
        if self.wiring.complete(source):
            logits = self.wiring.read_predictions(source, len(features))
        with (
            self._refusing_side_effects() if first else nullcontext(),
            self._sharing_statistics(norms, source, junction, rehearse),
        ):
            target_readings = self.read_target(step, target(), replay)
        return output, Readings(features, labels, logits, *target_readings, task)

    def read_target(
        self, step: Step, batch: Any, trace: Trace | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Replay a target batch as far as needed, and return its features and predictions."""
        wiring, trace, returned = self.wiring, trace or Trace(self._has_enough), None
        if not wiring.complete(trace):
            with trace.watching(wiring.layers):
                returned = self._replay(step, batches.shallow(batch))
        features = wiring.read_features(trace)
        if wiring.complete(trace):
            return features, wiring.read_predictions(trace, len(features))
        if self.target_forward is None or not isinstance(returned, Tensor):
            raise RuntimeError(
                "The target's pass never produced the predictions that the loss is given. Pass "
                "target_forward= a function of (module, batch) that returns them."
            )
        return features, returned.reshape(len(features), -1)

    def _has_enough(self, trace: Trace) -> bool:
        return self.target_forward is None and self.wiring.complete(trace)

    def _replay(self, step: Step, batch: Any) -> Any:
        if self.target_forward is not None:
            step = partial(self.target_forward, self.module)
        with self._unnoticed(), suppress(Stop):
            return step(batch)
        return None

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Keep a run out of the module's logs, metrics and attributes."""
        with ExitStack() as stack:
            # Compiled code cannot be stopped part of the way through.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(kept_attributes(self.module))
            for owners, names in (
                (self._loggers, ("log", "log_dict")),
                (self._metrics, ("update", "forward")),
            ):
                for owner in owners:
                    for name in names:
                        stack.enter_context(shadowed(owner, name, _muted))
            yield

    @contextmanager
    def _sharing_statistics(
        self, norms: list[nn.Module], source: Trace, junction: Junction | None, rehearse: bool
    ) -> Iterator[None]:
        """Give the target its rows of the joined call, and the source's statistics beyond it."""
        with ExitStack() as stack:
            if rehearse:
                stack.enter_context(kept_randomness(self.module.device))
            elif junction is not None and junction.joined:
                stack.enter_context(junction.resuming(norms))
            elif norms:
                self._check_unjoined()
            if norms:
                stack.enter_context(SourceStatistics(norms, source).applied())
            yield

    @contextmanager
    def _refusing_side_effects(self) -> Iterator[None]:
        state = dict(self.module.named_parameters()) | dict(
            self.module.named_buffers(recurse=False)
        )
        versions = {name: _torch.version(tensor) for name, tensor in state.items()}
        yield
        changed = [name for name in state if _torch.version(state[name]) != versions[name]]
        if changed and self.target_forward is None:
            raise RuntimeError(
                f"training_step changes {changed[0]!r} before its predictions, so replaying it on "
                "the target would do that twice. Pass target_forward= a function of "
                "(module, batch) that only runs the network."
            )

    def _find_by_running(self, step: Step, batch: Any, norms: list[nn.Module]) -> tuple[Any, Trace]:
        """Find the wiring on the real step, and return its output and its trace."""
        untouched = batches.shallow(batch)
        lineage = Lineage(self.module, batch, [*self.hints.layers, *norms])
        with lineage.following():
            output = step(batch)
        if loss_of(output) is not None:
            self._adopt(lineage, untouched)
        return output, lineage

    def _find_by_probing(self, step: Step, batch: Any) -> None:
        """Find the wiring on a throwaway run, because joining must be arranged before the step."""
        batch = batches.cloned(batch)
        untouched = batches.shallow(batch)
        lineage = Lineage(self.module, batch, self.hints.layers, partial(settled, hints=self.hints))
        with (
            kept_randomness(self.module.device),
            kept_buffers(self.module),
            self._unnoticed(),
            suppress(Stop),
            lineage.following(),
        ):
            if step(batch) is None:
                return
        self._junction = find_junction(lineage, self._adopt(lineage, untouched))
        if self._junction is None and self.forward == "joint":
            raise RuntimeError(
                "forward='joint' needs one submodule that holds every batch norm, runs outside "
                "any checkpoint and does nothing but map rows to rows. Pass forward='auto'."
            )

    def _adopt(self, lineage: Lineage, batch: Any) -> list[Visit]:
        self._wiring, read = find(lineage, self.hints, batch)
        for visit in norm_visits(lineage, read):
            if visit.in_checkpoint or isinstance(visit.module, nn.SyncBatchNorm):
                self._unshareable = visit.module
        return read

    def _check_unjoined(self) -> None:
        if self._unshareable is not None and tracks_statistics(self._unshareable):
            raise RuntimeError(
                f"{path_of(self.module, self._unshareable)!r} is a checkpointed or synchronised "
                "batch norm, and the two domains cannot share a call of it here. Pass "
                "forward='separate', which gives each domain its own statistics."
            )
        if self.forward == "joint":
            warnings.warn(
                "A target batch was not finite, or differs in shape from the source's, so it was "
                "not joined. Batch norm uses the source's statistics on such steps.",
                stacklevel=2,
            )


def loss_of(output: Any) -> Tensor | None:
    """The loss in what ``training_step`` returned."""
    items = batches.children(output)
    return output if items is None else items.get("loss")


def _muted(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(())
