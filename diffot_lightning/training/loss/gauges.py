"""The default loss's running averages, which say how strongly to act and what to believe."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from diffot_lightning.training.loss.coupling import TINY, View
from diffot_lightning.training.loss.recipe import Recipe
from diffot_lightning.training.loss.terms import KNOWN_MASS, Sums

#: With fewer rows in the memory, the loss is fainter in proportion.
_ENOUGH_ROWS = 128
#: The steps' worth of full strength that move the domains too far to judge their first distance.
_UNMOVED = 5.0
#: A larger misfit says no more, and a single one must not outweigh all the other steps.
_MOST_MISFIT = 10.0
#: What is left of the misfit when a step has a labelled target row for each anchor. A classifier
#: that trains on the target is not misled by the shift, so its predicted shares are believed.
_LEFT_BY_LABELS = 0.02
_FAINTEST = 1e-3  # too faint to matter, and still a gradient that shows the wiring to be sound
_SPREAD_RATE = 0.1  # about as quick as the memory is to forget, at usual batch sizes


class Gauges(NamedTuple):
    #: 0 until a source row has been seen, and then 1.
    started: Tensor
    #: How well the source is learnt, from 0 at chance to 1, and its features' variance.
    fit: Tensor
    spread: Tensor
    #: The sum of the loss's strength over all steps so far, in units of `_UNMOVED`.
    acted: Tensor
    #: How far apart the domains were while the loss had yet to move them.
    misfit: Tensor

    def after(
        self, sums: Sums, view: View, claimed: Tensor, chance: Tensor | None, recipe: Recipe
    ) -> tuple[Self, Tensor]:
        """The gauges after a step, and the strength of the loss in it.

        ``chance`` is the error of a model that has learnt nothing, or None if errors are unknown.
        """
        # The first batch that has a source row sets the averages, and one with none is ignored.
        present, rows = sums.source_rows.sign(), sums.source_rows.clamp_min(TINY)
        started = self.started.maximum(present)
        first = started - self.started
        rate = first.lerp(present, 1 / recipe.lag)
        spread = self.spread.lerp(sums.source_norms / rows, first.lerp(present, _SPREAD_RATE))
        if chance is None:
            fit, strength = self.fit, started * recipe.blind
        else:
            latest = torch.addcdiv(present, sums.errors / rows, chance, value=-1).clamp_min_(0)
            fit = self.fit.lerp(latest, rate)
            # Pairs made before the source is learnt are arbitrary, and would be locked in.
            strength = fit.pow(recipe.patience).clamp_min_(_FAINTEST)
        ready = sums.target_rows.minimum(started)  # 0 or 1: whether both domains have rows
        strength.mul_((view.count / _ENOUGH_ROWS).minimum(ready))

        # Once the loss has acted the domains look alike, whatever had set them apart. So a step
        # counts for as much of their first distance as it takes away.
        step = strength / _UNMOVED
        acted = self.acted + step
        share = step.expm1_().div_(acted.expm1().add_(TINY))
        left = torch.pow(_LEFT_BY_LABELS ** (1 / (KNOWN_MASS * len(claimed))), sums.known)
        misfit = self.misfit.lerp(_misfit(view, claimed, spread).mul_(left), share)
        # The further apart they were, the likelier the pairs are wrong, and the slower we go.
        slowed = torch.rsub(misfit, 1, alpha=-1 / recipe.far)  # 1 + misfit / far
        return type(self)(started, fit, spread, acted, misfit), strength.div_(slowed)


def _misfit(view: View, claimed: Tensor, spread: Tensor) -> Tensor:
    """The squared Wasserstein distance between two round clouds, over the first's variance.

    One is the target's. The other has the source's variance, and its mean where the predicted
    shares would put it. So a mere change of shares leaves it small.
    """
    variance = (view.weights @ view.targets.norms).sub_(view.mean @ view.mean)
    offset = torch.addmv(view.mean, view.anchors.T, claimed, alpha=-1)
    gap = spread.sqrt().sub_(variance.clamp_min_(TINY).sqrt())
    return torch.addcmul(offset @ offset, gap, gap).div_(variance).clamp_max_(_MOST_MISFIT)
