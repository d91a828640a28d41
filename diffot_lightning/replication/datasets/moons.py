"""Two moons, and the same points after a rotation (section 5.1)."""

import numpy as np
from sklearn.datasets import make_moons

ANGLES = range(10, 100, 10)


def moons(angle: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A source of 100 points, their classes, and the same points turned counter-clockwise."""
    source, y = make_moons(100, noise=0.05, random_state=seed)
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    return source, y, source @ np.array([[cos, sin], [-sin, cos]])
