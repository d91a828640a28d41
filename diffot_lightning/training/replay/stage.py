"""Taking a loaded batch through the user's hooks and step, unnoticed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.patching import Stop, shadowed
from diffot_lightning.training.replay.isolation import isolated

#: The user's ``training_step``, with every argument bound but the batch.
Step = Callable[[Any], Any]


@dataclass(frozen=True)
class Prepared:
    """A batch as the step takes it, and what the hooks stored for the step to find."""

    batch: Any
    stored: list[tuple[dict[Any, Any], Any, Any]] = field(default_factory=list)


@dataclass
class Stage:
    """Where the user's code runs.

    Attributes
    ----------
    module, roots
        The module, and every object that the step and the hooks belong to.
    hooks
        From a loaded batch to the step's.
    hooked
        Whether any of the user's code runs in ``hooks``.
    target_forward
        As the callback takes it.
    """

    module: nn.Module
    roots: list[Any]
    hooks: Callable[[Any], Any]
    hooked: bool
    target_forward: Callable[[Any, Any], Any] | None

    @property
    def device(self) -> torch.device:
        return self.module.device  # type: ignore[return-value]

    def prepare(self, loaded: Any) -> Prepared:
        """Run the hooks, outside autocast as Lightning does."""
        with torch.autocast(self.device.type, enabled=False):
            if not self.hooked:
                return Prepared(self.hooks(loaded))
            with isolated(self.roots) as effects:
                return Prepared(self.hooks(batches.cloned(loaded)), effects.snapshot.assignments())

    def replay(self, step: Step, prepared: Prepared, *inside: AbstractContextManager[Any]) -> Any:
        """Run the step on a copy of a batch, until it returns or one of ``inside`` stops it."""
        batch = batches.cloned(prepared.batch)
        with isolated(self.roots), ExitStack() as stack, suppress(Stop):
            for holder, key, value in prepared.stored:
                holder[key] = value
            for context in inside:
                stack.enter_context(context)
            if self.target_forward is not None:
                return self.target_forward(self.module, batch)
            return step(batch)
        return None


@contextmanager
def without_reentry() -> Iterator[None]:
    """Let torch's reentrant checkpoints run as ordinary ones, which give the same gradients.

    A reentrant one hides its tensors from autograd, and DDP refuses a second pass through it.
    """
    module = torch.utils.checkpoint
    reentrant = module.CheckpointFunction

    def apply(function: Any, preserve: bool, *args: Any) -> Any:
        if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return reentrant.apply(function, preserve, *args)  # which then trains nothing inside
        return module.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve)

    with shadowed(module, "CheckpointFunction", SimpleNamespace(apply=apply)):
        yield


def loss_of(output: Any) -> Tensor | None:
    """The loss in what ``training_step`` returned."""
    items = batches.children(output)
    return output if items is None else items.get("loss")
