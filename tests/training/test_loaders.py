"""The target's stream of batches, whatever loader it comes from."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from diffot_lightning.training.target.stream import Position, stream


def drawn(source, steps, start=None, world=1):
    """The global batches, as sets of rows, and the position after them."""
    streams = [
        islice(stream(source, 0, start or Position(), r, world), steps) for r in range(world)
    ]
    ranks = list(zip(*streams, strict=True))
    return [torch.cat([batch for batch, _ in step]).tolist() for step in ranks], ranks[-1][0][1]


def test_each_pass_is_shuffled_and_repeats_no_row():
    batches, _ = drawn(DataLoader(range(23), 5), 8)
    first, second = (sum(batches[k : k + 4], []) for k in (0, 4))  # noqa: RUF017
    assert len(set(first)) == len(set(second)) == 20
    assert sorted(first) != first != second


def test_the_stream_continues_on_another_number_of_ranks():
    unbroken, _ = drawn(DataLoader(range(23), 6), 7)
    before, position = drawn(DataLoader(range(23), 3), 2, world=2)
    after, _ = drawn(DataLoader(range(23), 2), 5, position, world=3)
    assert before + after == unbroken


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler([1, 4, 7, 9], torch.Generator()), "batch_size": 2},
        {"batch_sampler": [[1, 4], [7, 9]]},
    ],
)
def test_rows_that_a_sampler_holds_out_stay_out(options):
    batches, _ = drawn(DataLoader(range(23), **options), 3, world=2)
    assert [sorted(batch) for batch in batches] == [[1, 4, 7, 9]] * 3


def test_a_target_smaller_than_the_world_still_feeds_every_rank():
    assert drawn(DataLoader([5], 8), 2, world=3)[0] == [[5, 5, 5]] * 2
