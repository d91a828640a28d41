"""What must hold of every trial, by behaviour alone."""

import random
from copy import copy

import numpy as np
import torch

from diffot_lightning import DiffusionOT
from tests.training.kit import trainer
from tests.training.libraries.trial import BATCH

#: A loss with absolute weights, which acts from the first step.
PRESET = "jumbot/office-home"


def fit(trial, items=None, prepare=None, steps=2, options=None, **arguments):
    """Run the user's program, with the callback if there are target ``items``."""
    source = (trial.source or trial.loader)(trial.items(0))
    callback = items and DiffusionOT(items if trial.bare else trial.loader(items), **arguments)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    module = trial.module()
    if prepare:
        prepare(module)
    run = trainer(*[callback] if callback else [], max_steps=steps, **options or {})
    run.fit(module, source)
    return module, callback


def descending(rate, scale=1):
    """Give a module plain SGD, and multiply its loss."""

    def prepare(module):
        class Scaled(type(module)):
            def training_step(self, batch, batch_idx):
                out = super().training_step(batch, batch_idx)
                return scale * (out["loss"] if isinstance(out, dict) else out)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), rate / scale)

        module.__class__ = Scaled

    return prepare


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def garbled(value):
    if isinstance(value, torch.Tensor):
        return torch.full_like(value, torch.nan if value.is_floating_point() else -1)
    if isinstance(value, list):
        return [-100] * len(value)
    return "unknown" if isinstance(value, str) else -1


def relabelled(item, keys, change):
    """A copy of ``item`` with its labels changed, or without them if ``change`` is None."""
    new = list(item) if isinstance(item, tuple) else copy(item)
    for key in sorted(keys, reverse=True):
        if change:
            new[key] = change(new[key])
        else:
            del new[key]
    return tuple(new) if isinstance(item, tuple) else new


def assert_among(found, expected):
    """Each row of some columns, taken side by side, is a row of the others."""
    found, expected = (torch.cat([c.double() for c in side], 1) for side in (found, expected))
    assert len(found) >= BATCH
    assert found.shape[1] == expected.shape[1]
    nearest = expected[torch.cdist(found, expected).argmin(1)]
    torch.testing.assert_close(found, nearest, atol=1e-4, rtol=1e-3)


@torch.no_grad()
def all_rows(trial, module, shift):
    read = [trial.read(module, batch) for batch in trial.loader(trial.items(shift))]
    return map(torch.cat, zip(*read, strict=True))


def aligns_what_the_head_reads(trial):
    def frozen(module):
        descending(0)(module)
        module.eval()

    module, callback = fit(trial, trial.items(1), frozen, loss=PRESET)
    source, _, labels = all_rows(trial, module, shift=0)
    target, predictions, _ = all_rows(trial, module, shift=1)
    found = callback.alignment.domains
    if not trial.label_term:
        assert found.task is None
        sides = ([found.source], [source]), ([found.target], [target])
    elif labels.is_floating_point():
        sides = (
            ([found.source, found.labels], [source, labels]),
            ([found.target, found.predictions], [target, predictions]),
        )
    else:
        sides = (
            ([found.source, found.labels.argmax(1, keepdim=True)], [source, labels[:, None]]),
            ([found.target, found.predictions.softmax(1)], [target, predictions.softmax(1)]),
        )
    for side in sides:
        assert_among(*side)


def ignores_the_targets_labels(trial):
    items = trial.items(1)
    module, callback = fit(trial, items, loss=PRESET)
    adapted = weights(module)
    assert adapted.isfinite().all()
    assert callback.alignment.loss != 0
    for change in (garbled, None):
        others = [relabelled(item, trial.labels, change) for item in items]
        assert adapted.equal(weights(fit(trial, others, loss=PRESET)[0])), change


def leaves_no_trace(trial):
    def outcome(items):
        module, _ = fit(trial, items, weight=0)
        logged = module.trainer.callback_metrics
        return {
            "state": module.state_dict(),
            "metrics": {name: logged[name] for name in logged if not name.startswith("diffot/")},
            "draws": [random.random(), np.random.rand(), torch.rand(())],  # noqa: NPY002
        }

    torch.testing.assert_close(outcome(trial.items(1)), outcome(None), atol=0, rtol=0)


def follows_the_scale_of_the_loss(trial):
    """The error is set against what the alignment changes, so that an idle one cannot pass."""
    torch.set_default_dtype(torch.float64)
    try:
        # A weight of exactly 0 would draw other dropout masks. Llama computes its norms in
        # float32 whatever its weights are, and a power of 2 adds no rounding there.
        idle, once, scaled = (
            weights(fit(trial, trial.items(1), descending(0.05, scale), steps=1, weight=weight)[0])
            for weight, scale in [(1e-30, 1), (1, 1), (1, 1024)]
        )
    finally:
        torch.set_default_dtype(torch.float32)
    assert (scaled - once).norm() < 0.01 * (once - idle).norm()


CHECKS = [
    aligns_what_the_head_reads,
    ignores_the_targets_labels,
    leaves_no_trace,
    follows_the_scale_of_the_loss,
]
