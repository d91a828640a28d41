"""The default loss's constants. The book's chapter on the default halves and doubles each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """None of these depends on the features' scale, the labels' unit or the batch size."""

    #: Target rows in the memory: at least, and for each class. A batch is too small a graph.
    rows: int = 512
    rows_a_class: int = 64
    #: The step across: the weights of the classifier's log-probabilities, and of the squared
    #: distances to the classes' means, over the source's variance.
    sharpness: float = 1.5
    nearness: float = 1.0
    #: How many remembered rows a new one asks, and how many of them it counts as itself.
    neighbors: int = 5
    stay: float = 5.0
    #: The plan's regulariser λ. Below 1, the plan is sharper than the walk.
    reg: float = 0.5
    #: τ / (τ + λ), for the penalty τ on a departure from the source's shares, as in `Unbalanced`.
    firmness: float = 0.55
    #: The divergence from the source's shares past which the target's predictions say that its
    #: shares are different, in a unit that grows with the number of classes.
    skew: float = 0.06
    #: The distance between the domains, over the target's spread, past which they are not believed.
    misfit: float = 0.3
    #: The distance between the domains, in the same unit, that halves the loss's strength.
    far: float = 2.5
    #: Steps over which the source's fit is averaged, and its power in the loss's strength.
    lag: float = 30
    patience: float = 4
    #: How much drawing the source to its own anchors counts, beside drawing the target to them.
    source_weight: float = 3.0
    #: The weight of the walk from a class to a target row and back, and what softens its steps.
    round_trip: float = 0.5
    temperature: float = 2.5
    #: The loss's strength when nothing tells how well the source is learnt.
    blind: float = 0.25
