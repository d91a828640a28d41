"""Setting a run up on its first batch: the probe, its checks, and the ranks' agreement."""

from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from lightning.pytorch import Trainer

from diffot_lightning.training.base import batches, internals
from diffot_lightning.training.base.fields import equal
from diffot_lightning.training.monitors import checks
from diffot_lightning.training.replay.hints import Hints, resolve
from diffot_lightning.training.replay.passes import Passes, Run
from diffot_lightning.training.replay.probing.probe import Findings, Probe
from diffot_lightning.training.replay.stage import Stage, Step
from diffot_lightning.training.settings import Settings
from diffot_lightning.training.target.ranks import Ranks
from diffot_lightning.training.target.supply import Supply


class FirstStep:
    """One attempt on one loaded batch. It follows the user's hooks until :meth:`transferred`.

    Every rank makes the same attempt, and whatever fails on one is raised on all.
    """

    def __init__(self, trainer: Trainer, settings: Settings, supply: Supply, loaded: Any) -> None:
        self.trainer, self.settings, self.supply = trainer, settings, supply
        self.ranks = Ranks(trainer.global_rank, trainer.world_size)
        # Paths are resolved only now, because strategies replace submodules after setup.
        module = trainer.lightning_module
        hints = Hints(
            resolve(module, settings.features, "features"),
            resolve(module, settings.head, "head"),
            settings.labels,
            next(iter(settings.losses.values())).label_loss,
        )
        roots = internals.users_objects(trainer)
        hooks = partial(internals.to_device, trainer), internals.has_transfer_hooks(trainer)
        self.stage = Stage(module, roots, *hooks, settings.target_forward)
        self.probe = Probe(self.stage, hints, loaded, settings.forward)
        self._transferred: Any = None
        self._listening = ExitStack()
        self._listening.enter_context(self.probe.lineage)

    def transferred(self, batch: Any) -> None:
        """Stop following. ``batch`` is what the transfer hooks made."""
        self._listening.close()
        self._transferred = batches.cloned(batch)

    def follow(self, step: Step, batch: Any, *, arranged: bool) -> tuple[Run, bool]:
        """Follow a run of the step. Return it, and whether it was the real one."""
        if not equal(batch, self._transferred):  # on_train_batch_start has changed it
            owners = internals.batch_start_owners(self.trainer)
            self.stage.hooks = partial(internals.to_step, self.trainer, owners)
            self.stage.roots, self.stage.hooked = [*self.stage.roots, *owners], True
        return self.probe.follow(step, batch, arranged=arranged)

    def examine(self, step: Step, run: Run) -> Passes | None:
        """How to run the rest of the fit, or None if some rank's step skipped this batch."""
        found, told = self.ranks.together(partial(self._findings, step, run), _summary)
        if found is None or None in told:
            return None
        if len({task for task, _ in told}) > 1:
            raise RuntimeError(
                f"The ranks' first batches point to different tasks: {[task for task, _ in told]}. "
                "Name yours with loss=AlignmentLoss(label_loss=...)."
            )
        passes = found.passes if self.settings.default_loss else replace(found.passes, matched=None)
        if passes.wiring.measured is not None:
            passes.wiring = replace(passes.wiring, measured=fmean(scale for _, scale in told))
        self.supply.pattern(self.probe.loaded, found.roles)
        return passes

    def try_targets(self, step: Step, passes: Passes, targets: dict[str, Any], run: Run) -> None:
        """Take each target's batch to the loss, unnoticed, so that a mistake shows now."""

        def attempt() -> None:
            source = passes.read_source(run).rows
            for name, loaded in targets.items():
                with self.probe.unseen():
                    target = passes.read_target(step, loaded)
                checks.check_was_read(target)
                alone = copy(self.settings.losses[name])
                alone.group = None
                rows = source.features, source.labels, target.features, target.predictions
                alone.align(*rows, source_logits=source.predictions, task=passes.wiring.task)

        self.ranks.together(attempt)

    def _findings(self, step: Step, run: Run) -> Findings | None:
        if (found := self.probe.examine(step, run, self.supply.source_sample)) is not None:
            checks.check_inputs_matter(found)
        return found


def _summary(found: Findings | None) -> tuple[str, float | None] | None:
    wiring = None if found is None else found.passes.wiring
    return None if wiring is None else (repr(wiring.task), wiring.measured)
