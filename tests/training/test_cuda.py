"""The same answers on a GPU. Skipped where there is none."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffot_lightning import AlignmentLoss, diffusion_cost, solvers
from diffot_lightning.replication.protocols.speed_step import simulated_batch, step, worst_error
from diffot_lightning.training.loss.presets import PRESETS
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    descend,
    domains,
    exact_loss,
    joined_by_hand,
    loader,
    mlp,
    normed_by_hand,
    trainer,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make(name):
    return AlignmentLoss.from_preset(name) if name else AlignmentLoss()


@pytest.mark.parametrize("eps", [1, 0.01, 0.001])
def test_the_cost_equals_the_cpus_and_stays_on_the_device(eps):
    source, labels, target, _ = simulated_batch(200, 32, seed=0)
    cost = diffusion_cost(source.cuda(), labels.cuda(), target.cuda(), eps=eps)
    assert cost.is_cuda
    expected = diffusion_cost(source, labels, target, eps=eps)
    torch.testing.assert_close(cost.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [None, *PRESETS])
def test_every_loss_equals_the_cpus(name):
    found = step(make(name), simulated_batch(200, 32, 0, "cuda"))
    expected = step(make(name), simulated_batch(200, 32, 0))
    assert worst_error([tensor.cpu() for tensor in found], expected) < 0.01


def test_tf32_and_autocast_do_not_change_the_plan():
    batch, loss = simulated_batch(500, 128, 0, "cuda"), make("diffusion-uot/digits")
    expected = loss.align(*batch).plan.matrix
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda", torch.float16):
            found = loss.align(*batch).plan.matrix
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (found - expected).abs().sum() < 1e-5 * expected.sum()


class Transfers(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_device = any(getattr(argument, "is_cuda", False) for argument in args)
        if from_device and getattr(result, "is_cpu", False):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(
    ("name", "copies"), [("diffusion-uot/digits", False), ("m-pot/visda", True)]
)
def test_only_exact_solvers_copy_a_matrix_to_the_host(name, copies):
    with Transfers() as transfers:
        step(make(name), simulated_batch(500, 128, 0, "cuda"))
    assert (transfers.largest >= 500) == copies


@pytest.mark.parametrize(("precision", "atol"), [("32-true", 1e-4), ("bf16-mixed", 6e-3)])
def test_the_callback_equals_the_hand_written_loop(precision, atol):
    xs, ys, xt = domains()
    expected = descend(mlp(norm=True), lambda net: normed_by_hand(net, xs, ys, xt))
    net = mlp(norm=True).float()
    callback = aligning(loader(xt.float()), loss=exact_loss(solver=solvers.Unbalanced(0.1, 1)))
    fit = trainer(callback, accelerator="cuda", devices=1, precision=precision)
    fit.fit(Plain(net), loader(xs.float(), ys))
    assert_same(net.double(), expected, atol)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_synchronised_batch_norm_equals_one_process_on_the_joined_batch():
    xs, ys, xt = domains()
    net = mlp(norm=True)
    expected = descend(net, lambda net: joined_by_hand(net, xs, ys, xt))
    options = {"accelerator": "cuda", "devices": 2, "strategy": "ddp_spawn", "sync_batchnorm": True}
    trainer(aligning(loader(xt, batch_size=5), forward="joint"), **options).fit(
        Plain(net), loader(xs, ys, batch_size=6)
    )
    assert_same(net, expected, 1e-5)
