import copy

import pytest
import torch
from torch import nn

from diffot_lightning.training.two_stage import in_blocks


@pytest.mark.parametrize(("rows", "blocks"), [(12, 2), (13, 3), (5, 4), (1, 2)])
def test_rows_keep_their_order(rows, blocks):
    inputs = torch.arange(rows, dtype=torch.float32)[:, None]
    torch.testing.assert_close(in_blocks(nn.Softsign(), inputs, blocks), inputs / (1 + inputs))


def test_the_second_pass_repeats_dropout_and_leaves_the_running_statistics():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    reference, inputs = copy.deepcopy(network), torch.randn(8, 3)

    torch.manual_seed(1)
    in_blocks(network, inputs, 2).square().sum().backward()
    torch.manual_seed(1)
    for rows in ([0, 1, 4, 5], [2, 3, 6, 7]):
        reference(inputs[rows]).square().sum().backward()

    torch.testing.assert_close(network.state_dict(), reference.state_dict())
    for ours, theirs in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
