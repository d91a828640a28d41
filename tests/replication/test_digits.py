import bz2
import gzip
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.io import savemat
from torchvision import datasets

from diffot_lightning.geometry import EuclideanCost
from diffot_lightning.replication.chapters import digits
from diffot_lightning.replication.datasets.digits import load_digits, stand_in_digits
from diffot_lightning.replication.protocols import digits as digits_protocol
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.machine import Machine
from diffot_lightning.replication.protocols.recipes import recipe


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


@pytest.fixture
def folder(tmp_path):
    """Twenty images of each domain and split, in the official formats."""
    rng, labels = np.random.default_rng(0), np.arange(20, dtype=np.uint8) % 10
    for name in ("MNIST/raw", "USPS", "SVHN"):
        (tmp_path / name).mkdir(parents=True)
    for mnist, usps, svhn in (("train", "usps", "train"), ("t10k", "usps.t", "test")):
        for name, header, values in (
            ("images-idx3", [2051, 20, 28, 28], rng.integers(256, size=20 * 784, dtype=np.uint8)),
            ("labels-idx1", [2049, 20], labels),
        ):
            contents = np.array(header, ">i4").tobytes() + values.tobytes()
            (tmp_path / f"MNIST/raw/{mnist}-{name}-ubyte.gz").write_bytes(gzip.compress(contents))
        row = " ".join(f"{index + 1}:{value:.3f}" for index, value in enumerate(rng.random(256)))
        lines = "".join(f"{label + 1} {row}\n" for label in labels)
        (tmp_path / f"USPS/{usps}.bz2").write_bytes(bz2.compress(lines.encode()))
        images = rng.integers(256, size=(32, 32, 3, 20), dtype=np.uint8)
        savemat(tmp_path / f"SVHN/{svhn}_32x32.mat", {"X": images, "y": labels[:, None] + 1})
    return tmp_path


@pytest.mark.parametrize("domain", ["mnist", "usps", "svhn"])
def test_the_readers_agree_with_torchvision(domain, data_dir, tmp_path, monkeypatch):
    for name, copy in (("MNIST", "MNIST"), ("USPS", "USPS"), ("SVHN-mini", "SVHN")):
        shutil.copytree(data_dir / name, tmp_path / copy, copy_function=shutil.copyfile)
    if domain == "mnist":
        (tmp_path / "MNIST/raw").chmod(0o755)
        for path in list((tmp_path / "MNIST/raw").iterdir()):
            datasets.utils.extract_archive(str(path))
        theirs = datasets.MNIST(tmp_path, train=False)
    elif domain == "usps":
        theirs = datasets.USPS(tmp_path / "USPS", train=False)
    else:  # These files are a small cut of SVHN, so their checksums differ.
        monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
        theirs = datasets.SVHN(tmp_path / "SVHN", split="test")
    pixels = torch.as_tensor(theirs.data).float()
    pixels = pixels if domain == "svhn" else pixels[:, None]
    ours = load_digits(tmp_path, domain, "test", size=pixels.shape[-1], channels=pixels.shape[1])
    torch.testing.assert_close(ours.tensors[0], pixels / 127.5 - 1, atol=0.008, rtol=0)
    assert ours.tensors[1].tolist() == list(theirs.labels if domain == "svhn" else theirs.targets)


@pytest.mark.parametrize(
    ("task", "network"),
    [("svhn-mnist", ""), ("usps-mnist", "small"), ("mnist-usps", "large-batch-norm")],
)
def test_every_task_runs_from_files_in_the_official_layout(folder, task, network):
    options = {"methods": "diffusion", "seeds": 1, "epochs": 1, "settings": {"batch_size": 20}}
    [row] = digits.run("paper", data=folder, tasks=task, network=network, **options).itertuples()
    assert row.task == task
    assert row.curve == [row.before, row.accuracy]


def test_the_recropped_stand_in_trains_the_half_size_network(folder):
    images = np.zeros((20, 32, 32, 3), np.uint8)
    images[..., 0] = 255
    (folder / "shifts").mkdir()
    np.savez(folder / "shifts/svhn_recropped.npz", X=images, y=np.arange(20) % 10)
    pixels = load_digits(folder, "recropped", size=16, channels=3).tensors[0]
    torch.testing.assert_close(pixels.mean((0, 2, 3)), torch.tensor([1.0, -1, -1]))
    options = {"methods": "jumbot", "epochs": 1, "settings": {"batch_size": 20}}
    [row] = digits.run("cpu", data=folder, tasks=digits.RECROPPED, **options).itertuples()
    assert row.digit != row.taken_for
    assert 0 < row.lost == row.lost_curve[-1] <= 100 - row.accuracy


def test_a_missing_file_is_named_before_anything_trains(folder):
    (folder / "USPS/usps.t.bz2").unlink()
    with pytest.raises(FileNotFoundError, match=r"usps\.t\.bz2 does not exist.*download"):
        digits.run("paper", data=folder)
    assert not (folder / "runs").exists()


def test_adaptation_helps_and_never_sees_the_targets_labels(monkeypatch, tmp_path):
    schedule = digits_protocol.Schedule("tiny", 4, 3, settings={"batch_size": 50})
    run = digits_protocol.train(tmp_path, "stand-in", schedule, "diffusion", 0)
    assert run["accuracy"] > run["before"] + 5

    source, target, test = stand_in_digits(size=8)
    target.tensors[1].zero_()
    monkeypatch.setattr(digits_protocol, "stand_in_digits", lambda **_: [source, target, test])
    assert digits_protocol.train(tmp_path, "stand-in", schedule, "diffusion", 0) == run


def test_each_control_differs_from_the_diffusion_preset_only_as_named():
    settings = {"reg": 0.05, "eps": 2, "learning_rate": 0.5, "mass": 0.3}
    ours, plain, labels = (
        recipe(name, "digits", settings)
        for name in ("diffusion", "euclidean-control", "label-control")
    )
    assert (ours.loss.cost.eps, ours.loss.solver.reg, ours.learning_rate) == ((2, 2, 2), 0.05, 0.5)
    assert plain.loss.cost == EuclideanCost()
    assert [plan.loss.feature_weight for plan in (ours, plain, labels)] == [1, 1, 0]
    for control in (plain, labels):
        assert control.loss.solver == ours.loss.solver
        assert (control.loss.label_weight, control.learning_rate) == (1, 0.5)
    exact = recipe("exact-control", "digits", settings).loss
    assert exact.cost == replace(ours.loss.cost, median_rows=ours.batch_size)
    assert exact.solver == replace(ours.loss.solver, tol=1e-5)
    assert recipe("default", "digits", {}).options == {}
    with pytest.raises(ValueError, match="Did you mean 'tau'"):
        recipe("jumbot", "digits", {"tao": 1})


def test_a_batch_that_does_not_split_lists_the_counts_that_would():
    with pytest.raises(ValueError, match=r"\[1, 3, 5, 13, 15\]"):
        Machine(devices=4).share(195)


@pytest.mark.parametrize(
    ("build", "shape", "widths"),
    [
        (networks.small_digit_backbone, (1, 28, 28), [32, 64, 128]),
        (networks.large_digit_backbone, (3, 32, 32), [32, 32, 64, 64, 128, 128]),
    ],
)
def test_the_networks_are_the_published_ones(build, shape, widths):
    network = build()
    convolutions = [layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert [layer.out_channels for layer in convolutions] == widths
    assert network(torch.zeros(2, *shape)).shape == (2, 128)


def test_the_quoted_runs_agree_with_the_quoted_means():
    for name in ("JUMBOT", "Diffusion"):
        for runs, (mean, sd) in zip(digits.TABLE_6[name], digits.TABLE_1A[name], strict=True):
            assert (np.mean(runs), np.std(runs, ddof=1)) == pytest.approx((mean, sd), abs=0.006)
