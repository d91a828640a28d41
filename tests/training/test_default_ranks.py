"""The default loss on two real gloo ranks with uneven batches, against one process."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from diffot_lightning import AlignmentLoss, CrossEntropy, SquaredError
from diffot_lightning.training.loss.memory import stored
from tests.training.test_default import as_task, batch_of

#: Where the first rank's source and target rows end, step by step. At None, one row is NaN.
CUTS = [(20, 40), (0, 63), (64, 0), None, (0, 0), (33, 1)]


def steps(task, rank=None):
    """Each step's loss, memory, and gradient for the whole batch."""
    loss, found = AlignmentLoss(label_loss=task, group=None if rank is None else "auto"), []
    if isinstance(task, SquaredError):  # whose first memory is centred rank by rank
        group, loss.group = loss.group, None
        loss(*as_task(task, *batch_of(9))[0])
        loss.group = group
    for seed, cuts in enumerate(CUTS):
        (source, labels, target, logits), own = as_task(task, *batch_of(seed))
        given = target if cuts else target + torch.tensor([torch.nan] + [0] * 63)[:, None]
        s, t = ({None: slice(None), 0: slice(k), 1: slice(k, None)}[rank] for k in cuts or (9, 9))
        result = loss.align(source[s], labels[s], given[t], logits[t], source_logits=own[s])
        gradients = torch.autograd.grad(result.loss, [source, target, logits])
        found.append((result.loss.detach(), stored(result.recent), torch.cat(gradients, 1)))
    return found


@pytest.mark.xdist_group("ranks")
def test_two_ranks_share_one_loss_and_one_memory(tmp_path):
    command, root = [sys.executable, "-m", "tests.training.test_default_ranks"], Path(__file__)
    ranks = [subprocess.Popen([*command, k, tmp_path], cwd=root.parents[2]) for k in "01"]
    assert [process.wait() for process in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"{k}.pt") for k in "01")
    expected = steps(CrossEntropy()) + steps(SquaredError())
    for one, other, (loss, memory, gradient) in zip(first, second, expected, strict=True):
        torch.testing.assert_close(one[:2], other[:2], atol=0, rtol=0)
        torch.testing.assert_close(one[:2], (loss, memory))
        torch.testing.assert_close((one[2] + other[2]) / 2, gradient)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), 2, rank)
    torch.save(steps(CrossEntropy(), rank) + steps(SquaredError(), rank), folder / f"{rank}.pt")
