"""Targets that are, or are not, already sharded, on two gloo ranks. Run by ``test_loaders.py``."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

sys.path.insert(0, str(Path(__file__).parents[2]))

from diffot_lightning.training.target.feed import Feed
from diffot_lightning.training.target.stream import Position
from tests.training.kit import Plain, domains, loader, mlp, trainer
from tests.training.test_loaders import ROWS, Negated, Sliced, draws, rows_of


class OwnSharding(DistributedSampler):
    pass


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def everyones(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def each_row_comes_once_a_pass(run, rank):
    mine = ROWS[rank::2]
    for target in (
        DataLoader(ROWS, 4),
        DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS)),
        DataLoader(ROWS, 4, sampler=OwnSharding(ROWS)),
        DataLoader(ROWS, 4, sampler=SubsetRandomSampler(mine)),
        DataLoader(mine, 4),
        DataLoader(Rows(mine), 4),
        DataLoader(Rows(ROWS), 4),
        Negated(ROWS, 4),
        Sliced(),
    ):
        feed = Feed(run, target)
        rows = rows_of(rows_of(everyones(draws(feed, 3)[0])))
        assert sorted(map(abs, rows)) == list(ROWS), target
        assert len(list(feed.sample(0, 2048))) == 3


def shards_whose_sums_agree_are_still_shards(run, rank):
    rows = torch.eye(8)[rank::2]
    assert rows_of(draws(Feed(run, DataLoader(Rows(rows), 2)), 2)[0]) == rows.tolist()


def unequal_shards_resume_from_the_first_ranks_position(run, rank):
    mine = (ROWS[:8], ROWS[8:])[rank]
    for target in (DataLoader(mine, 4), DataLoader(Rows(mine), 4)):
        feed = Feed(run, target)
        position = everyones(draws(feed, 11)[1])[0]
        assert draws(Feed(run, target), 7, position) == draws(feed, 7, position)
        assert len(list(feed.sample(0, 2048))) == 2


def an_error_on_one_rank_is_raised_on_both(run, rank):
    def collate(items):
        return 1 / rank

    for target, message in (
        (DataLoader(Rows(ROWS[:rank]), 4), "target is empty"),
        (DataLoader(ROWS, 4, collate_fn=collate), "division by zero"),
    ):
        with pytest.raises(Exception, match=message):
            Feed(run, target).draw(0, Position())


def check(run, _):
    each_row_comes_once_a_pass(run, run.global_rank)
    shards_whose_sums_agree_are_still_shards(run, run.global_rank)
    unequal_shards_resume_from_the_first_ranks_position(run, run.global_rank)
    an_error_on_one_rank_is_raised_on_both(run, run.global_rank)


if __name__ == "__main__":
    torch.set_num_threads(1)
    checking = LambdaCallback(on_train_start=check)
    trainer(checking, devices=2, strategy="ddp_fork").fit(Plain(mlp()), loader(*domains()[:2]))
