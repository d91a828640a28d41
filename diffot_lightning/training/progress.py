"""What the callback stores in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from diffot_lightning.training.loss.memory import Recent, restored, stored
from diffot_lightning.training.target.stream import Position

VERSION = 2


@dataclass
class TargetProgress:
    """One target's place in its stream, and what the loss remembers of it."""

    position: Position = field(default_factory=Position)
    memory: Recent | None = None


@dataclass
class Progress:
    """How far the callback has come. It is stored as numbers and tensors, which load safely."""

    seed: int
    #: Optimiser steps since the callback was attached.
    steps: int = 0
    #: Counted on the device, so that no step waits to read it.
    nonfinite_steps: Tensor | int = 0
    #: The scale of a hand-written loss, which is measured once.
    scale: float | None = None
    targets: dict[str, TargetProgress] = field(default_factory=dict)
    labelled: Position = field(default_factory=Position)

    def of(self, name: str) -> TargetProgress:
        """A target's progress. One that a checkpoint does not know starts afresh."""
        return self.targets.setdefault(name, TargetProgress())

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "seed": self.seed,
            "steps": self.steps,
            "nonfinite_steps": int(self.nonfinite_steps),
            "scale": self.scale,
            "targets": {
                name: vars(target.position) | {"memory": stored(target.memory)}
                for name, target in self.targets.items()
            },
            "labelled": dict(vars(self.labelled)),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        state = _from_version_1(state) if state.get("version") == 1 else state
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint holds DiffusionOT state of version {state.get('version')}, and "
                f"this release reads up to version {VERSION}. Upgrade diffot_lightning."
            )
        targets = {
            name: TargetProgress(Position(t["passes"], t["offset"]), restored(t["memory"]))
            for name, t in state["targets"].items()
        }
        counts = (state[key] for key in ("seed", "steps", "nonfinite_steps", "scale"))
        return cls(*counts, targets, Position(**state["labelled"]))  # type: ignore[call-arg]


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    place = {"passes": state["target_passes"], "offset": state["target_offset"]}
    only = {"": place | {"memory": state["recent"]}}
    return state | {"version": 2, "scale": None, "targets": only, "labelled": {}}
