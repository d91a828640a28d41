"""One alignment step (cost, plan, loss, backward), timed beside its peers."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from diffot_lightning import AlignmentLoss
from diffot_lightning.replication.protocols.memory import in_fresh_process, with_peak_bytes
from diffot_lightning.replication.protocols.peers import skada_deepjdot
from diffot_lightning.replication.protocols.textbook import dense_loss

Batch = tuple[Tensor, Tensor, Tensor, Tensor]
Loss = Callable[..., Tensor]

OURS, DEFAULT = "Ours", "Ours, default loss"
TEXTBOOK, JUMBOT, SKADA, PRODUCTS = "Textbook", "JUMBOT on POT", "skada DeepJDOT", "Five products"
LOOSE = ", loosened"
CONTENDERS = (OURS, DEFAULT, TEXTBOOK, TEXTBOOK + LOOSE, JUMBOT, JUMBOT + LOOSE, SKADA, PRODUCTS)

_ON_POT = {
    TEXTBOOK: partial(dense_loss, diffusion=True, weights=(1, 1), reg=0.02, tau=1),
    JUMBOT: partial(dense_loss, diffusion=False, weights=(0.1, 0.1), reg=0.1, tau=1),
}


def simulated_batch(rows: int, width: int, seed: int, device: str = "cpu") -> Batch:
    """Sigmoid features of ten classes, as in the digits network, with a shifted, noisier target."""
    generator = torch.Generator().manual_seed(seed)
    normal = partial(torch.randn, generator=generator)
    centres, labels = normal(10, width), torch.arange(rows) % 10
    hidden = centres[torch.randint(10, (rows,), generator=generator)]
    source = (1.5 * centres[labels] + normal(rows, width)).sigmoid()
    target = (hidden + 0.5 * normal(width) + 1.3 * normal(rows, width)).sigmoid()
    logits = (target - 0.5) @ centres.T * (20 / width) + 0.5 * normal(rows, 10)
    source, target, logits = (t.to(device).requires_grad_() for t in (source, target, logits))
    return source, labels.to(device), target, logits


def step(loss: Loss, batch: Batch) -> list[Tensor]:
    """The loss, and its gradients for the two sets of features and the logits."""
    value = loss(*batch)
    if not value.requires_grad:
        return [value]
    return [value.detach(), *torch.autograd.grad(value, [batch[0], batch[2], batch[3]])]


def worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error, in the Euclidean norm, of the loss and each gradient."""
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


def _contender(name: str, sample: Batch) -> Loss:
    if name == OURS:
        return AlignmentLoss.from_preset("diffusion-uot/digits")
    if name == DEFAULT:
        return AlignmentLoss()
    if name == PRODUCTS:
        return _five_products
    if name == SKADA:
        deepjdot_loss = skada_deepjdot()
        return lambda xs, ys, xt, logits: deepjdot_loss(ys, logits, xs, xt, 0.001, 0.0001)
    loss = _ON_POT[name.removesuffix(LOOSE)]
    if not name.endswith(LOOSE):
        return loss
    # The loosest tolerance that keeps the peer within 1% of itself, on a batch that is not timed.
    exact = step(loss, sample)
    loosened = (partial(loss, tol=tol) for tol in (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 1e-4))
    return next((f for f in loosened if worst_error(step(f, sample), exact) < 0.01), loss)


@torch.no_grad()
def _five_products(source: Tensor, labels: Tensor, target: Tensor, logits: Tensor) -> Tensor:
    """Three Gram matrices and the two products of the backward pass, by plain torch."""
    across = source @ target.T
    products = (source @ source.T, target @ target.T, across @ target, across.T @ source)
    return torch.stack([product[0, 0] for product in products]).sum()


def clock(device: str) -> float:
    """The time in milliseconds, once the device has caught up."""
    if device != "cpu":
        torch.accelerator.synchronize()
    return 1000 * time.perf_counter()


def busy(device: str) -> float:
    """The same, but on one CPU thread the processor time, which other jobs do not swell."""
    alone = device == "cpu" and torch.get_num_threads() == 1
    return 1000 * time.process_time() if alone else clock(device)


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Hold torch and NumPy's libraries to ``count`` threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)


def time_steps(
    rows: int, width: int, threads: int, rounds: int, contenders: Sequence[str], device: str
) -> list[dict[str, Any]]:
    """Each contender's median time over the same fresh batches, and our error on them.

    The contenders take turns in three laps, so that a drift of the machine falls on all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    with on_threads(threads):
        sample = simulated_batch(rows, width, rounds, device)
        losses = {name: _contender(name, sample) for name in contenders}
        for lap in range(min(3, rounds)):
            for name, loss in losses.items():
                if lap == 0 or rows <= 500:  # a small step is slower for the cache left cold
                    step(loss, sample if rows <= 2000 else simulated_batch(500, width, 0, device))
                for seed in range(lap, rounds, 3):
                    batch, start = simulated_batch(rows, width, seed, device), busy(device)
                    results[name, seed] = step(loss, batch)
                    times[name].append(busy(device) - start)

    table = [{"contender": name, "ms": round(median(times[name]), 2)} for name in contenders]
    if OURS in contenders and TEXTBOOK in contenders:
        errors = (worst_error(results[OURS, k], results[TEXTBOOK, k]) for k in range(rounds))
        table[contenders.index(OURS)]["error"] = round(max(errors), 5)
    return table


def peak_memory(contender: str, rows: int, width: int) -> dict[str, float]:
    """The MiB that one step on the CPU adds to a fresh process."""
    return {"mib": round(in_fresh_process(_added_bytes, contender, rows, width) / 2**20)}


def _added_bytes(contender: str, rows: int, width: int) -> int:
    small, batch = simulated_batch(64, width, 0), simulated_batch(rows, width, 0)
    step(loss := _contender(contender, small), small)
    return with_peak_bytes(partial(step, loss, batch), interval=0.001)[1]
