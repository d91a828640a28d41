"""A plain training loop, for peers and ablations: it is several times as fast as a Trainer."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning._torch import BatchNorm
from diffot_lightning.replication.datasets.benchmark import Domain
from diffot_lightning.replication.protocols.benchmark.tasks import Domains, Task


class Method(nn.Module):
    """A loss to add to the source's. This one adds nothing, and never sees the target."""

    #: One of `STATISTICS`, or None to leave the target out.
    statistics: str | None = None

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        """The loss, from the source's and the target's features and outputs."""
        return labels.new_zeros(())

    def prepare(self, network: nn.Sequential) -> None:
        """Change the fresh network."""

    def labelled(self, rows: Domain) -> Domain:
        """The rows that the task's loss is taken on, given the source's batch."""
        return rows

    def finish(self, network: nn.Module, target: Tensor) -> None:
        """Change the trained network, given the target's inputs."""


def _normalised(layer: BatchNorm, x: Tensor, momentum: float) -> Tensor:
    running = (layer.running_mean, layer.running_var) if momentum else (None, None)
    return F.batch_norm(x, *running, layer.weight, layer.bias, True, momentum)


def _by_source(layer: BatchNorm, source: Tensor, target: Tensor) -> list[Tensor]:
    variance, mean = torch.var_mean(source, [0, *range(2, source.ndim)], correction=0, keepdim=True)
    scale = (variance + layer.eps).rsqrt() * layer.weight.view_as(mean)
    return [layer(source), (target - mean) * scale + layer.bias.view_as(mean)]


SOURCES = "the source's"
#: How a batch-norm layer treats a batch of each domain, and which statistics it keeps.
STATISTICS = {
    "joint": lambda layer, s, t: layer(torch.cat([s, t])).split([len(s), len(t)]),
    SOURCES: _by_source,
    "by domain, keep the target's": lambda layer, s, t: [_normalised(layer, s, 0), layer(t)],
    "by domain, keep both": lambda layer, s, t: [layer(s), layer(t)],
}


def _features(body: nn.Module, source: Tensor, target: Tensor, statistics: str) -> Tensor:
    x = torch.cat([source, target])
    for layer in body.children():
        if isinstance(layer, BatchNorm):
            x = torch.cat(STATISTICS[statistics](layer, *x.split([len(source), len(target)])))
        else:
            x = layer(x)
    return x


def batches(rows: int, size: int, seed: int) -> Iterator[Tensor]:
    """The indices of full batches, in a new order on each pass, without end."""
    generator, size = torch.Generator().manual_seed(seed), min(size, rows)
    while True:
        yield from torch.randperm(rows, generator=generator).split(size)[: rows // size]


@torch.no_grad()
def scores(task: Task, network: nn.Module, domains: Domains) -> dict[str, float]:
    """The score on the target, and on the source's held-out rows."""
    (_, labels), held, target = domains
    source, score = (task.score(network.eval()(x), y, labels) for x, y in (held, target))
    return {"score": round(score, 2), "source": round(source, 2)}


def train(task: Task, domains: Domains, method: Method, seed: int) -> dict[str, float]:
    """Train with ``method``, and score the last step."""
    return scores(task, fitted(task, domains, method, seed), domains)


def fitted(task: Task, domains: Domains, method: Method, seed: int) -> nn.Module:
    """The network after its last step, in evaluation mode."""
    (xs, ys), _, (xt, _) = domains
    torch.manual_seed(seed)
    method.prepare(network := task.build(xs, ys))
    body, head = network
    optimizer = task.optimise([*network.parameters(), *method.parameters()])
    sources = batches(len(xs), task.batch_size, seed)
    targets = batches(len(xt), task.batch_size, seed + 1000)
    for _, rows, others in zip(range(task.steps), sources, targets, strict=False):
        x, y = method.labelled((xs[rows], ys[rows]))
        if method.statistics is None:
            loss = task.loss(network(x), y)
        else:
            both, sizes = _features(body, x, xt[others], method.statistics), len(x)
            features, outputs = (list(x.tensor_split([sizes])) for x in (both, head(both)))
            loss = task.loss(outputs[0], y) + method(features, outputs, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    method.finish(network, xt)
    return network.eval()
