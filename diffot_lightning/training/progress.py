"""What the callback stores in a checkpoint."""

from dataclasses import dataclass, field
from typing import Any, Self

from diffot_lightning.training.loss.memory import Memory, restored, stored
from diffot_lightning.training.target.stream import Position

VERSION = 1


@dataclass
class Progress:
    """How far the callback has come. It is stored as numbers and tensors, which load safely."""

    seed: int
    #: Optimiser steps since the callback was attached.
    steps: int = 0
    nonfinite_steps: int = 0
    position: Position = field(default_factory=Position)
    recent: Memory | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "seed": self.seed,
            "steps": self.steps,
            "nonfinite_steps": self.nonfinite_steps,
            "target_passes": self.position.passes,
            "target_offset": self.position.offset,
            "recent": stored(self.recent),
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        if state.get("version") != VERSION:
            raise ValueError(
                f"The checkpoint holds DiffusionOT state of version {state.get('version')}, and "
                f"this release reads version {VERSION}. Upgrade diffot_lightning."
            )
        position = Position(state["target_passes"], state["target_offset"])
        recent = restored(state["recent"])
        return cls(state["seed"], state["steps"], state["nonfinite_steps"], position, recent)
