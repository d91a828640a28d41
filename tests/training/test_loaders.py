"""The target's stream of batches, whatever loader it comes from."""

import multiprocessing
import os
import random
import subprocess
import sys
from itertools import count, cycle, islice
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
    get_worker_info,
)

from diffot_lightning import BalancedSampler, DiffusionOT
from diffot_lightning.training.target.feed import Feed
from diffot_lightning.training.target.loaders import as_loader, check_target
from diffot_lightning.training.target.ranks import Ranks
from diffot_lightning.training.target.stream import Position, Stream
from tests.training.kit import Plain, domains, loader, mlp, trainer

ROWS = range(24)
START = Position()


def feed_of(target, source=None, rows=1, blind=None):
    """A feed whose Trainer holds ``source``."""
    run = trainer()
    if source is not None:
        run.fit_loop._combined_loader = CombinedLoader(source)
    feed = Feed(run, target)
    feed.rows, feed.blind = rows, blind
    return feed


def draws(feed, steps, position=START):
    """Some batches, and the position after them."""
    batches = []
    for _ in range(steps):
        batch, position = feed.draw(0, position)
        batches.append(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
    return batches, position


def rows_of(batches):
    return [row for batch in batches for row in batch]


def dealt(source, steps, start=START, world=1):
    """The global batches, and the position after them."""
    streams = [Stream.of(source, Ranks(rank, world)).open(0, start) for rank in range(world)]
    ranks = list(islice(zip(*streams, strict=True), steps))
    return [torch.cat([batch for batch, _ in step]).tolist() for step in ranks], ranks[-1][0][1]


class Third(Sampler):
    """Another third of the rows in each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(ROWS[self.epoch % 3 :: 3])


class ThirdInBatches(Third):
    def __iter__(self):
        return iter(BatchSampler(super().__iter__(), 4, False))


class SelfCounting(Sampler):
    """Keeps a generator of its own between passes."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(24).tolist())


class Endless(Sampler):
    def __iter__(self):
        for _ in range(20):
            yield from torch.randperm(24).tolist()
        raise TimeoutError("far more was drawn than was needed")


class Undated(Dataset):
    epoch = None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return 100 * self.epoch + index


class Dated(Undated):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Cursor(IterableDataset):
    """Keeps its place on itself, and shuffles its own list."""

    def __init__(self):
        self.order, self.rng = list(ROWS), random.Random(0)

    def __iter__(self):
        self.rng.shuffle(self.order)
        self.place = -1
        return self

    def __next__(self):
        self.place += 1
        if self.place == 24:
            raise StopIteration
        return self.order[self.place]


class Negated(DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


class Sliced:
    """A loader that is no DataLoader."""

    def __iter__(self):
        return iter(torch.randperm(24).split(4))


class OwnIterator:
    """A loader or a batch sampler that starts again whenever it is asked for an iterator."""

    def __iter__(self):
        self.left = list(torch.randperm(24).split(4))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class Slotted(Sampler):
    __slots__ = ("rows",)

    def __init__(self):
        self.rows = 24

    def __iter__(self):
        return iter(range(self.rows))


def stateful():
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(ROWS, 4, shuffle=True)


def lit(**options):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # older ones would ask the network
    streaming = pytest.importorskip("litdata.streaming")
    folder = Path("lit").resolve()
    if not folder.exists():
        cache = streaming.Cache(str(folder), chunk_size=6)
        for row in ROWS:
            cache[row] = row
        cache.done()
        cache.merge()
    data = streaming.StreamingDataset(str(folder), shuffle=True)
    return streaming.StreamingDataLoader(data, **options) if options else data


def web(batched_by):
    wds = pytest.importorskip("webdataset")
    with wds.TarWriter("rows.tar") as writer:
        for row in ROWS:
            writer.write({"__key__": str(row), "cls": row})
    rows = wds.WebDataset("rows.tar", shardshuffle=False).decode().map(lambda row: row["cls"])
    return batched_by(wds, rows)


KINDS = {
    "plain": lambda: DataLoader(ROWS, 4),
    "own generator": lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.default_generator),
    "bare": lambda: list(ROWS),
    "batch of one": lambda: DataLoader(ROWS),
    "set_epoch": lambda: DataLoader(ROWS, 4, sampler=Third()),
    "set_epoch of batches": lambda: DataLoader(ROWS, batch_sampler=ThirdInBatches()),
    "set_epoch of rows": lambda: DataLoader(Subset(Dated(), ROWS), 4),
    "self-counting": lambda: DataLoader(ROWS, 4, sampler=SelfCounting()),
    "endless": lambda: DataLoader(ROWS, 4, sampler=Endless()),
    "cursor": lambda: DataLoader(Cursor(), 4),
    "cursor, batch of one": lambda: DataLoader(Cursor()),
    "own __iter__": lambda: Negated(ROWS, 4),
    "no DataLoader": Sliced,
    "its own iterator": OwnIterator,
    "sampler is its own iterator": lambda: DataLoader(ROWS, batch_sampler=OwnIterator()),
    "sampler with slots": lambda: DataLoader(ROWS, 4, sampler=Slotted()),
    "torchdata": stateful,
    "litdata": lambda: lit(batch_size=4),
    "litdata, batch of one": lambda: lit(batch_size=1),
    "bare litdata": lit,
    "WebLoader": lambda: web(lambda wds, rows: wds.WebLoader(rows, batch_size=4)),
    "WebLoader, batch of one": lambda: web(lambda wds, rows: wds.WebLoader(rows)),
    "bare WebDataset": lambda: web(lambda wds, rows: rows),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@each_kind
def test_every_row_comes_in_turn_in_batches_of_the_right_size(make):
    batches, _ = draws(feed_of(make(), rows=4), 12)
    assert {len(batch) for batch in batches} == {4}
    for start in (0, 6):
        assert sorted(abs(row) % 100 for row in rows_of(batches[start : start + 6])) == list(ROWS)


@each_kind
def test_a_resumed_stream_goes_on_as_the_unbroken_one(make):
    feed = feed_of(make(), rows=4)
    _, position = draws(feed, 14)
    assert draws(feed_of(make(), rows=4), 9, position) == draws(feed, 9, position)


@each_kind
def test_the_sample_is_fixed_and_disturbs_nothing(make):
    unbroken, _ = draws(feed_of(make(), rows=4), 16)
    feed, position, batches, samples = feed_of(make(), rows=4), START, [], []
    states = torch.get_rng_state(), random.getstate()
    for _ in range(4):
        samples.append([batch.tolist() for batch in feed.sample(0, 9)])
        more, position = draws(feed, 4, position)
        batches += more
    assert batches == unbroken
    assert samples == [unbroken[:2]] * 4
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()


def test_the_sample_repeats_no_row_of_a_short_iterable():
    assert sorted(torch.cat(list(feed_of(Sliced()).sample(0, 2048))).tolist()) == list(ROWS)


def test_the_sample_takes_no_row_from_a_stream_that_is_read_once():
    class Live(IterableDataset):
        def __init__(self):
            self.rows = count()

        def __iter__(self):
            return self.rows

    feed = feed_of(DataLoader(Live(), 4))
    before, position = draws(feed, 2)
    assert len(list(feed.sample(0, 12))) == 3
    assert rows_of(before + draws(feed, 4, position)[0]) == list(ROWS)


def test_each_pass_is_shuffled_and_repeats_no_row():
    batches, _ = dealt(DataLoader(range(23), 5), 8)
    first, second = rows_of(batches[:4]), rows_of(batches[4:])
    assert len(set(first)) == len(set(second)) == 20
    assert sorted(first) != first != second


@pytest.mark.parametrize("make", [lambda: Negated(ROWS, 4), lambda: KINDS["set_epoch"]()])
def test_rows_in_their_stored_order_are_shuffled_whoever_gives_them(make):
    rows = [abs(row) for row in rows_of(draws(feed_of(make()), 2)[0])]
    assert rows != sorted(rows)


def test_a_position_of_version_one_names_the_rows_that_it_did():
    """The rows are those that release 0.2.0 drew."""
    assert dealt(DataLoader(ROWS, 5), 3, Position(2, 10))[0] == [
        [0, 6, 3, 9, 4],
        [19, 1, 14, 23, 5],
        [15, 18, 1, 23, 8],
    ]
    assert dealt(DataLoader(ROWS, 3, shuffle=True), 2, Position(1, 18), world=2)[0] == [
        [9, 18, 17, 19, 23, 2],
        [22, 6, 1, 23, 9, 20],
    ]


def test_the_stream_continues_on_another_number_of_ranks():
    unbroken, _ = dealt(DataLoader(range(23), 6), 7)
    before, position = dealt(DataLoader(range(23), 3), 2, world=2)
    after, _ = dealt(DataLoader(range(23), 2), 5, position, world=3)
    assert before + after == unbroken


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler([1, 4, 7, 9], torch.Generator()), "batch_size": 2},
        {"batch_sampler": [[1, 4], [7, 9]]},
    ],
)
def test_rows_that_a_sampler_holds_out_stay_out(options):
    batches, _ = dealt(DataLoader(range(23), **options), 3, world=2)
    assert [sorted(batch) for batch in batches] == [[1, 4, 7, 9]] * 3


def test_a_distributed_sampler_that_is_not_of_these_ranks_keeps_its_part():
    quarter = DistributedSampler(ROWS, 4, 1, shuffle=False)
    assert set(rows_of(dealt(DataLoader(ROWS, 3, sampler=quarter), 8)[0])) == set(ROWS[1::4])


def test_a_target_smaller_than_the_world_still_feeds_every_rank():
    assert dealt(DataLoader([5], 8), 2, world=3)[0] == [[5, 5, 5]] * 2


def test_rows_that_a_sampler_puts_together_stay_together():
    groups = np.arange(24) // 6
    batches, _ = dealt(DataLoader(ROWS, 4, sampler=BalancedSampler(groups, 4)), 12)
    assert all(sorted(groups[batch]) == [0, 1, 2, 3] for batch in batches)


def test_the_last_rows_of_a_fixed_order_are_not_lost():
    class Backwards(Sampler):
        def __iter__(self):
            return reversed(ROWS)

    backwards = DataLoader(ROWS, 5, sampler=Backwards())
    assert dealt(backwards, 5)[0] == [batch.tolist() for batch in backwards]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "sampler": RandomSampler(ROWS, True, num_samples=10**12)},
        {"batch_size": 4, "sampler": cycle(ROWS)},
        {"batch_sampler": ([row, row + 1, row + 2, row + 3] for row in cycle(ROWS[::4]))},
    ],
)
def test_a_sampler_need_not_end(options):
    assert set(rows_of(draws(feed_of(DataLoader(ROWS, **options)), 60)[0])) == set(ROWS)


def mark_worker(_):
    get_worker_info().dataset.epoch = 7


def test_workers_hear_of_each_pass_and_find_the_users_data_set():
    batches, _ = dealt(DataLoader(Dated(), 24, num_workers=1, worker_init_fn=mark_worker), 3)
    assert [{row // 100 for row in batch} for batch in batches] == [{0}, {1}, {2}]


@pytest.mark.parametrize("data", [ROWS, Cursor()])
def test_rewinding_stops_the_workers_at_once(data):
    others = multiprocessing.active_children()
    feed = feed_of(DataLoader(data, 4, num_workers=1, persistent_workers=True))
    draws(feed, 2)
    assert len(list(feed.sample(0, 8))) == 2
    assert len(set(multiprocessing.active_children()) - set(others)) == 1
    feed.rewind()
    assert set(multiprocessing.active_children()) <= set(others)


def test_a_data_set_that_the_source_reads_too_keeps_its_epoch():
    both = Dated()
    both.set_epoch(5)
    draws(feed_of(Subset(both, ROWS[:4]), DataLoader(Subset(both, ROWS[4:]), 4)), 3)
    assert both.epoch == 5


def test_a_change_that_the_user_makes_to_the_sampler_is_seen():
    sampler = SubsetRandomSampler([0, 1])
    feed = feed_of(DataLoader(ROWS, 2, sampler=sampler))
    _, position = draws(feed, 1)
    sampler.indices = [8, 9]
    assert sorted(draws(feed, 1, position)[0][0]) == [8, 9]


def test_single_rows_are_joined_only_where_they_fit():
    ragged = [torch.ones(length) for length in range(1, 13)]

    def shape(**options):
        return np.shape(draws(feed_of(DataLoader(ragged, **options), rows=12), 1)[0][0])

    assert shape()[0] == 1
    assert shape(collate_fn=lambda items: pad_sequence(items, batch_first=True)) == (12, 12)
    ready = DataLoader(torch.ones(6, 2, 5), collate_fn=lambda items: items[0])
    assert np.shape(draws(feed_of(ready, rows=3), 1)[0][0]) == (2, 5)


def test_a_rare_row_of_another_shape_does_not_end_a_stream_of_single_rows():
    rows = [torch.ones(2 + (row == 1)) for row in range(40)]
    batches, _ = draws(feed_of(DataLoader(rows), rows=4), 10)
    assert sorted(map(len, batches)) == [1] + [4] * 9


def test_graphs_are_batched_by_their_own_loader_or_the_sources():
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(x=torch.ones(n, 2)) for n in range(1, 9)]
    own = geometric.loader.DataLoader(graphs, 4)
    for feed in (feed_of(own), feed_of(graphs, own)):
        batches, _ = draws(feed, 2)
        assert [batch.num_graphs for batch in batches] == [4, 4]
        assert sum(len(batch.x) for batch in batches) == 36


def test_a_bare_stream_of_ready_batches_is_not_batched_again():
    class Ready(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(6, 4, 5))

    batch = draws(feed_of(Ready(), DataLoader(torch.ones(8, 5), 2)), 1)[0][0]
    assert np.shape(batch) == (4, 5)


def test_webdataset_pipelines_are_batched_once_whatever_the_source_is():
    def pipeline(finish):
        return web(lambda wds, rows: finish(wds, rows.map(lambda row: (torch.ones(5) * row,))))

    web_source = pipeline(lambda wds, rows: wds.WebLoader(rows, batch_size=4))
    plain_source = DataLoader([(torch.ones(5), 0)] * 8, 4)
    for source, finish in (
        (web_source, lambda wds, rows: rows),
        (web_source, lambda wds, rows: rows.batched(4)),
        (plain_source, lambda wds, rows: rows.batched(4)),
        (plain_source, lambda wds, rows: wds.WebLoader(rows, batch_size=8).unbatched()),
    ):
        (batch,), _ = draws(feed_of(pipeline(finish), source, rows=4), 1)
        assert batch[0].shape == (4, 5)


def test_a_data_set_that_only_a_worker_can_read_is_read_there():
    target = DataLoader(Undated(), num_workers=1, worker_init_fn=mark_worker)
    feed = feed_of(target, target)
    assert feed.source_items(2) is None
    assert draws(feed, 1)[0][0][0] >= 700


def test_a_bare_iterable_is_not_read_twice_by_the_sources_workers():
    assert as_loader(Cursor(), DataLoader(ROWS, 4, num_workers=2), 4).num_workers == 1


def readable_only(items):
    return default_collate([item for item in items if item is not None])


@pytest.mark.parametrize("collate", [None, readable_only])
def test_unreadable_rows_and_batches_are_left_out(collate):
    holes = [row if row > 19 else None for row in ROWS]
    for target in (DataLoader(holes, 2, collate_fn=collate), holes):
        batches, _ = draws(feed_of(target, DataLoader(ROWS, 2, collate_fn=collate)), 12)
        assert all(batches)
        assert set(rows_of(batches)) == {20, 21, 22, 23}
    with pytest.raises(ValueError, match="no readable row"):
        draws(feed_of(DataLoader([None] * 8, 2, collate_fn=collate)), 1)


def leak(items):
    return torch.tensor([x + 100 * y for x, y in items])


def unlabel(items, borrowed):
    return [(item, 1) if borrowed else (item[0], 0) for item in items]


class Pairs(IterableDataset):
    def __iter__(self):
        return ((row, 5) for row in ROWS)


class Relayed(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(
    "target",
    [
        DataLoader(list(Pairs()), 4, collate_fn=leak, num_workers=1),
        DataLoader(Pairs(), 4, collate_fn=leak),
        Relayed(list(Pairs()), 4, collate_fn=leak),
        Wrapped(DataLoader(Pairs(), 4, collate_fn=leak)),
    ],
)
def test_a_collate_function_sees_only_blinded_items(target):
    feed = feed_of(target, blind=unlabel)
    assert sorted(rows_of(draws(feed, 6)[0])) == list(ROWS)
    assert max(map(max, feed.sample(0, 24))) == 23
    assert next(iter(target)).min() >= 500  # the user's loader is as it was


def test_a_bare_data_set_borrows_the_first_sources_collate_function():
    source = {"a": [DataLoader(list(Pairs()), 3, collate_fn=leak)], "b": DataLoader(ROWS)}
    feed = feed_of(list(ROWS), source, blind=unlabel)
    assert sorted(rows_of(draws(feed, 8)[0])) == [100 + row for row in ROWS]
    assert feed.source_items(3) == ([(0, 5), (11, 5), (23, 5)], leak)


def test_looking_at_the_sources_items_does_not_move_it_on():
    source = DataLoader(Cursor(), 4)
    batches = iter(source)
    first = next(batches)
    assert len(feed_of(ROWS, source).source_items(5)[0]) == 5
    assert sorted(torch.cat([first, *batches]).tolist()) == list(ROWS)
    assert feed_of(ROWS, Sliced()).source_items(5) is None


@pytest.mark.parametrize("target", [iter([1]), iter(DataLoader(ROWS)), 5, {1, 2}, Dataset()])
def test_what_cannot_be_read_again_and_again_is_refused(target):
    with pytest.raises(TypeError, match="target="):
        check_target(target)


def test_a_method_is_called_again_when_lightning_reloads_and_a_resume_agrees(tmp_path):
    xs, ys, xt = domains()

    def fit(*callbacks, epochs, **arguments):
        loads = []

        class Rows(Dataset):
            def __init__(self, epoch):
                self.epoch = epoch

            def __len__(self):
                return len(xt)

            def __getitem__(self, row):
                read.append((self.epoch, row))
                return xt[row]

        class Data(pl.LightningDataModule):
            def train_dataloader(self):
                return loader(xs, ys, batch_size=6)

            def unlabelled(self):
                return DataLoader(Rows(self.trainer.current_epoch // 2), 3)

        read = []
        note = LambdaCallback(on_train_batch_end=lambda *_: loads.append(read[-3:]))
        options = {"max_steps": -1, "max_epochs": epochs, "reload_dataloaders_every_n_epochs": 2}
        run = trainer(DiffusionOT("unlabelled"), note, *callbacks, **options)
        run.fit(Plain(mlp()), Data(), **arguments)
        return loads

    unbroken = fit(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1), epochs=5)
    assert [batch[0][0] for batch in unbroken] == [0] * 4 + [1] * 4 + [2] * 2
    for epoch in (1, 2):
        resumed = fit(epochs=5, ckpt_path=tmp_path / f"epoch={epoch}.ckpt")
        assert resumed == unbroken[2 * epoch + 2 :]


def test_two_real_ranks():
    script = Path(__file__).with_name("loader_ranks.py")
    subprocess.run([sys.executable, script], check=True, timeout=300)
