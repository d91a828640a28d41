"""Fitting at a rate of 0, so that what was aligned can be computed from the network afterwards."""

import torch
from torch import nn

from tests.training.kit import (
    Plain,
    aligning,
    trainer,
)


class Still(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def aligned(net, step, source, target):
    """The rows of a second step, which goes by what the first one showed."""
    callback = aligning(target, loss="jumbot/office-home")
    trainer(callback).fit(Still(net, step), source)
    return callback.alignment.domains


def assert_rows(found, expected):
    """Two lists of columns hold the same rows, in any order."""
    found, expected = (
        torch.column_stack([column.detach().double() for column in side])
        for side in (found, expected)
    )
    assert found.shape == expected.shape
    distances = torch.cdist(found, expected, compute_mode="donot_use_mm_for_euclid_dist")
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 1e-6


def assert_classes(found, source, labels, target, logits):
    assert_rows([found.source, found.labels.argmax(1)], [source, labels])
    assert_rows([found.target, found.predictions], [target, logits])


def layers(body, head):
    net = nn.Sequential()
    net.body, net.head = body, head
    return net.double()


def likelihood(logits, labels):
    """The cross-entropy, by hand."""
    return -logits.log_softmax(1).gather(1, labels[:, None]).mean()
