"""Choosing, among a step's comparisons with labels, those that the alignment follows."""

import warnings

from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.probing.evidence import Evidence
from diffot_lightning.training.replay.probing.supervision import Supervision

#: A loss that counts for less than this share of another is auxiliary, as those of GoogLeNet are.
_ASIDE = 1 / 3


def chosen(seen: Evidence, uses: list[Supervision]) -> list[Supervision]:
    """The main head of the main task, and its like for each further batch of source rows."""
    if not uses:
        return []
    # Of several tasks, take one by position, and otherwise the first that is not an aside.
    least = _ASIDE * max(use.strength for use in uses)
    first = min(uses, key=lambda u: (u.site.sampler is None, u.strength < least, u.origin.time))
    # An auxiliary head counts for less, or else is the shallower.
    main = max(
        (use for use in uses if use.labels == first.labels),
        key=lambda use: (float(f"{use.strength:.2g}"), use.origin.depth, -use.site.features.number),
    )
    chosen = [main]
    for use in uses:
        if all(_other_rows(seen, use, other) for other in chosen):
            chosen.append(use)
    layer = seen.hints.features
    if layer is not None and sum(v.module is layer for v in seen.lineage.visits) > len(chosen):
        warnings.warn(
            f"{path_of(seen.lineage.root, layer)!r} runs more than once in a step. DiffusionOT "
            "aligns the output that the predictions come from.",
            stacklevel=2,
        )
    return sorted(chosen, key=lambda use: use.origin.time)


def _other_rows(seen: Evidence, use: Supervision, other: Supervision) -> bool:
    """Whether two sites do the same job on different rows."""
    if use is other or use.site.task != other.site.task:
        return False
    shared = use.site.features.layer is other.site.features.layer
    if not shared and use.origin.paths & other.origin.paths:
        return False
    first, second = (u.site.read(seen.lineage, seen.batch, seen.total, 0) for u in (use, other))
    if any(
        a is not None and a.shape[1:] != b.shape[1:]
        for a, b in zip(vars(first).values(), vars(second).values(), strict=True)
    ):
        return False
    return use.site.features != other.site.features
