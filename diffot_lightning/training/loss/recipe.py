"""The default loss's constants. The book's chapter on the default halves and doubles each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """None of these depends on the features' scale, the labels' unit or the batch size."""

    #: Target rows in the memory, at least. A batch is too small a graph to walk on.
    rows: int = 512
    #: How many remembered rows a new one asks, and how many of them it counts as itself.
    neighbors: int = 4
    stay: float = 3.0
    #: The plan's regulariser. Below 1, the plan is sharper than the predictions.
    reg: float = 0.4
    #: The penalty on the plan's departure from the source's class shares, as in `Unbalanced`.
    tau: float = 0.5
    #: A row's mass is the walk's belief in its pairing, to this power.
    doubt: float = 1.0
    #: The divergence from the source's shares, over the log of the number of classes, past which
    #: the target's predictions say that its shares are different.
    skew: float = 0.17
    #: The distance between the domains, over the target's spread, past which they are not believed.
    misfit: float = 0.25
    #: Steps over which the source's fit is averaged, and its power in the loss's strength.
    lag: float = 30
    patience: float = 4
    #: How much drawing the source to its own anchors counts, beside drawing the target to them.
    source_weight: float = 1.0
    #: The loss's strength when nothing tells how well the source is learnt.
    blind: float = 0.25
