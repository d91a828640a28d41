"""Checkpoints, and the target stream that they continue."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

from diffot_lightning import DiffusionOT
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
        rows = (x for x in seen if len(x) == 5 and not torch.isin(x, XS).any())
        return torch.stack(list(rows)).unique_consecutive(dim=0)  # a batch may be replayed twice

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
    found = callback.state_dict()
    assert [found[key] for key in ("version", "seed", "steps", "nonfinite_steps")] == [2, 3, 40, 1]
    assert found["targets"] == {"": {"passes": 2, "offset": 10, "memory": None}}
    with pytest.raises(ValueError, match="Upgrade"):
        callback.load_state_dict(state | {"version": 3})


def test_a_checkpoint_that_release_0_2_0_wrote_resumes():
    """Three steps of the default loss on ``mlp()``, with ten target rows in batches of four."""
    path, (xs, ys, xt) = Path(__file__).parent / "fixtures/release_0_2_0.pth", domains()
    stored, callback = torch.load(path), DiffusionOT(loader(xt, batch_size=4))
    assert stored["callbacks"]["DiffusionOT"]["version"] == 1
    trainer(callback, max_steps=4).fit(module := Plain(mlp()), loader(xs, ys), ckpt_path=path)
    state = callback.state_dict()
    assert (state["steps"], state["targets"][""]["passes"], state["targets"][""]["offset"]) == (
        4,
        1,
        8,
    )
    (resumed := Plain(mlp())).load_state_dict(stored["state_dict"])
    assert_same(module.net, descend(resumed.net, lambda n: F.cross_entropy(n(xs), ys), 1), 0.01)
