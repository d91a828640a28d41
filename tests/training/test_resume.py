"""Checkpoints, and the target stream that they continue."""

import subprocess
import sys
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from diffot_lightning import DiffusionOT
from diffot_lightning.training.target.stream import Position, stream
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    descend,
    domains,
    loader,
    mlp,
    trainer,
)

XS, YS, XT = domains(m=23)


class Noisy(Dataset):
    """A target with a random transform."""

    def __len__(self):
        return len(XT)

    def __getitem__(self, index):
        return XT[index] + 0.1 * torch.randn(5)


class Shard(IterableDataset):
    def __iter__(self):
        return iter(XT)


class Killed(Exception):
    pass


def kill(fit, *_):
    if fit.current_epoch == 2:
        raise Killed


@pytest.mark.parametrize(
    "target",
    [DataLoader(Noisy(), 5), DataLoader(Noisy(), 5, num_workers=1), Shard()],
    ids=["random transform", "worker", "iterable"],
)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(target, tmp_path):
    def fit(*callbacks, seed=0, **arguments):
        module = Plain(mlp(norm=True, seed=seed))
        run = trainer(DiffusionOT(target), *callbacks, max_steps=-1, max_epochs=4)
        run.fit(module, loader(XS, YS, batch_size=4), **arguments)
        return module

    with pytest.raises(Killed):
        fit(ModelCheckpoint(tmp_path, "epoch"), LambdaCallback(on_train_batch_end=kill))
    assert_same(fit(ckpt_path=tmp_path / "epoch.ckpt", seed=1), fit(), atol=0)


def test_a_resume_mid_epoch_continues_the_target(tmp_path):
    def targets(steps, **arguments):
        seen, callback = [], aligning(loader(XT, batch_size=5), features="net.body.0")
        module = Plain(mlp())
        module.net.body[0].register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
        run = trainer(callback, saving, max_steps=steps)
        run.fit(module, loader(XS, YS, batch_size=4), **arguments)
        return [x for x in seen if len(x) == 5]

    unbroken = targets(6)
    torch.testing.assert_close(targets(6, ckpt_path=tmp_path / "step=2.ckpt"), unbroken[2:])


def test_it_joins_a_run_whose_checkpoint_predates_it(tmp_path):
    before = trainer(max_steps=3)
    before.fit(Plain(mlp()), loader(XS, YS))
    before.save_checkpoint(tmp_path / "old.ckpt")
    module, callback = Plain(mlp(seed=1)), aligning(loader(XT), warmup=1)
    trainer(callback, max_steps=6).fit(module, loader(XS, YS), ckpt_path=tmp_path / "old.ckpt")
    warmed = descend(mlp(), lambda net: F.cross_entropy(net(XS), YS), 4)
    assert_same(module.net, descend(warmed, lambda net: by_hand(net, XS, YS, XT)))


def test_a_checkpoint_loads_safely_without_this_package(tmp_path):
    fit = trainer(DiffusionOT(loader(XT)))
    fit.fit(Plain(mlp()), loader(XS, YS))
    fit.save_checkpoint(tmp_path / "run.ckpt")
    script = (
        "import sys; sys.modules['diffot_lightning'] = None; import torch; "
        "print(torch.load('run.ckpt', weights_only=True)['callbacks']['DiffusionOT']['steps'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2"


def test_state_of_version_one_loads_and_a_later_version_is_refused():
    state = {"version": 1, "seed": 3, "steps": 40, "nonfinite_steps": 1}
    state |= {"target_passes": 2, "target_offset": 10, "recent": None}
    callback = DiffusionOT(loader(XT))
    callback.load_state_dict(state)
    assert callback.state_dict() == state
    with pytest.raises(ValueError, match="Upgrade"):
        callback.load_state_dict(state | {"version": 2})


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
