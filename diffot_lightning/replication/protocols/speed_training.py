"""What the callback adds to a whole training step, in one process and across ranks."""

import socket
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionOT
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.machine import fit_quietly
from diffot_lightning.replication.protocols.networks import PlainClassifier
from diffot_lightning.replication.protocols.speed_step import busy, clock, simulated_batch, step

HAND_WRITTEN = "Hand-written, no alignment"


class BothDomains(PlainClassifier):
    """Forwards and backpropagates both domains, and aligns nothing."""

    target: Tensor

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        target = self.target[torch.randperm(len(self.target))[: len(images)]].to(images.device)
        logits = self(torch.cat([images, target]))
        own = nn.functional.cross_entropy(logits[: len(images)], labels)
        return own + logits[len(images) :].square().mean()


class _Stopwatch(Callback):
    def __init__(self, device: str) -> None:
        self.device = device
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.start = busy(self.device)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.times.append(busy(self.device) - self.start)


def time_training(rows: int, steps: int, precision: str, device: str) -> list[dict[str, Any]]:
    """The median step of the small digits network on random images, with and without aligning."""
    torch.manual_seed(0)
    source, target = torch.randn(2, 4 * rows, 1, 28, 28)
    loader = DataLoader(TensorDataset(source, torch.arange(4 * rows) % 10), rows)
    losses = {HAND_WRITTEN: None, "Preset": "diffusion-uot/digits", "Default loss": None}
    times: dict[str, list[float]] = {name: [] for name in losses}
    for _ in range(3):
        for name, loss in losses.items():
            kind = BothDomains if name == HAND_WRITTEN else PlainClassifier
            head, stopwatch = nn.Linear(networks.DIGIT_FEATURES, 10), _Stopwatch(device)
            model = kind(networks.small_digit_backbone(), head, adam)
            model.target = target
            callbacks: list[Callback] = [stopwatch]
            if name != HAND_WRITTEN:
                callbacks += [DiffusionOT(TensorDataset(target), loss=loss, warmup=0)]
            options = {"accelerator": device, "precision": precision, "max_steps": steps + 2}
            fit_quietly(model, [loader], callbacks, **options)
            times[name] += stopwatch.times[2:]
    return [{"step": name, "ms": round(median(values), 1)} for name, values in times.items()]


def adam(model: LightningModule) -> torch.optim.Optimizer:
    """Adam at its defaults."""
    return torch.optim.Adam(model.parameters())


def time_ranks(sizes: Sequence[int], rounds: int) -> list[dict[str, Any]]:
    """One rank's alignment step by global batch, on two gloo ranks of one thread each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_time_rank, (port, sizes, rounds, queue), nprocs=2)
    return queue.get()


def _time_rank(rank: int, port: int, sizes: Sequence[int], rounds: int, queue: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    table = []
    for rows in sizes:
        loss, times = AlignmentLoss.from_preset("diffusion-uot/digits"), []
        for seed in range(rounds + 1):
            whole = simulated_batch(rows, 128, seed)
            source, labels, target, logits = (tensor.chunk(2)[rank] for tensor in whole)
            dist.barrier()
            start = clock("cpu")
            step(loss, (source, labels, target, logits))
            times.append(clock("cpu") - start)
        ranks = loss.align(source, labels, target, logits).ranks
        table.append({"rows": rows, "group size": ranks, "ms": round(median(times[1:]), 1)})
    if rank == 0:
        queue.put(table)
    dist.destroy_process_group()
