"""Runs under two real gloo ranks. Each scenario returns what ``test_ranks`` should compare."""

import sys
import traceback

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from diffot_lightning import BalancedSampler, DiffusionOT
from diffot_lightning.training.loss import gather
from tests.training.dense import DENSE, by_keywords, segmenter, tagged, texts, transformer
from tests.training.kit import (
    Plain,
    aligning,
    classify,
    domains,
    exact_loss,
    loader,
    mlp,
    trainer,
    whole,
)

XS, YS, XT = domains()
MANY = domains(n=300, m=300)
AS_GIVEN = {"use_distributed_sampler": False}


def halves():
    """Each rank's source loader, and the target loader that the callback shards."""
    return loader(XS, YS, batch_size=6), loader(XT, batch_size=5)


def alternate(batch_size):
    """Every other source row, unshuffled, for scenarios in which the order matters."""
    rank = dist.get_rank()
    return loader(XS[rank::2], YS[rank::2], batch_size=batch_size)


def fitted(module, callback, source, strategy=None, validation=None, **options):
    fit = trainer(callback, devices=2, strategy=strategy or DDPStrategy(), **options)
    fit.fit(module, source, validation)
    state = {
        name: getattr(t, "full_tensor", t.clone)() for name, t in module.net.state_dict().items()
    }
    return {"state": state, "logged": {k: float(v) for k, v in fit.callback_metrics.items()}}


def ddp(net=None, **strategy):
    source, target = halves()
    return fitted(Plain(net or mlp()), aligning(target), source, DDPStrategy(**strategy))


def static_graph():
    return ddp(static_graph=True)


def unused_parameters():
    net = mlp()
    net.body[0].spare = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    result = ddp(net, find_unused_parameters=True)
    del result["state"]["body.0.spare"]
    return result


def batch_norm():
    callback = aligning(DataLoader(Shards((5, 5)), 5))
    return fitted(Plain(mlp(norm=True)), callback, alternate(6), **AS_GIVEN)


def accumulation():
    source, target = alternate(3), halves()[1]
    return fitted(Plain(mlp()), aligning(target), source, accumulate_grad_batches=2, **AS_GIVEN)


def default_loss():
    xs, ys, xt = MANY
    callback = DiffusionOT(loader(xt, batch_size=150))
    return fitted(Plain(mlp()), callback, loader(xs, ys, batch_size=150), max_steps=4)


class Sharded(Plain):
    def configure_model(self):
        for part in (self.net.body, self.net.head, self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    source, target = halves()
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    # A validation after each step also replays the target, to score it.
    return fitted(Sharded(mlp()), aligning(target), source, strategy, validation=source)


class Shards(IterableDataset):
    def __init__(self, sizes, rows=XT):
        self.parts = rows.split(list(sizes))

    def __iter__(self):
        return iter(self.parts[dist.get_rank() % len(self.parts)])


def uneven():
    """Seven source rows and three target rows on one rank, and five and seven on the other."""
    mine = slice(7) if dist.get_rank() == 0 else slice(7, None)
    callback = aligning(DataLoader(Shards((3, 7)), 8))
    return fitted(Plain(mlp()), callback, whole((XS[mine], YS[mine])), **AS_GIVEN)


def unequal_shards():
    callback = aligning(DataLoader(Shards((2, 8)), 3))
    return fitted(Plain(mlp()), callback, halves()[0], max_steps=7)


def unsharded_iterable():
    return fitted(Plain(mlp()), aligning(DataLoader(Shards((10,)), 5)), halves()[0])


def non_finite():
    rows = XT.clone()
    rows[0] = torch.nan
    return fitted(Plain(mlp()), aligning(DataLoader(Shards((5, 5), rows), 5)), halves()[0])


def labelled():
    source, target = halves()
    callback = aligning(target, labelled_target=TensorDataset(XT[:1], YS[:1]))
    return fitted(Plain(mlp()), callback, source)


def segmentation():
    xs, masks, xt = DENSE
    source, target = loader(xs, masks, batch_size=1), loader(xt, batch_size=1)
    return fitted(Plain(segmenter()), aligning(target), source)


def tagging():
    rank, net = dist.get_rank(), transformer(transformers.BertForTokenClassification)
    source, target = whole(tagged(texts(3, 5 + rank, seed=rank))), Shards((5, 5))
    target.parts = [[texts(2, 6 - 2 * r, padding=3, seed=7 + r)] for r in range(2)]
    callback = aligning(DataLoader(target, batch_size=None))
    return fitted(Plain(net, by_keywords), callback, source, **AS_GIVEN)


def skipping():
    """One rank skips its first batch and its last, by returning a loss of zero."""

    def step(module, batch):
        skips = dist.get_rank() == 1 and module.global_step != 1
        return module.net(batch[0]).sum() * 0 if skips else classify(module, batch)

    return fitted(Plain(mlp(), step), aligning(halves()[1]), alternate(6), max_steps=3, **AS_GIVEN)


def failing_together():
    """Only one rank's target lacks an input."""
    target = Shards((5, 5))
    target.parts = [[{"x": XT, "z": XT}], [{"x": XT}]]
    module = Plain(
        mlp(), lambda module, batch: classify(module, (batch["x"] + batch["z"], batch["y"]))
    )
    source, callback = (
        whole({"x": XS, "z": XS.clone(), "y": YS}),
        aligning(DataLoader(target, None)),
    )
    try:
        fitted(module, callback, source, **AS_GIVEN)
    except (RuntimeError, ValueError) as error:
        return {"error": str(error)}
    return {"error": ""}


def groups():
    """With the limit lowered, the global batch is past it and each rank plans alone."""
    before, gather.MAX_PLAN_ROWS = gather.MAX_PLAN_ROWS, 8
    result = fitted(Plain(mlp()), aligning(DataLoader(Shards((5, 5)), 5)), alternate(6), **AS_GIVEN)
    gather.MAX_PLAN_ROWS = before
    return result


def scores():
    source, target = halves()
    fit = trainer(aligning(target), devices=2, strategy=DDPStrategy(), num_sanity_val_steps=0)
    fit.fit(Plain(mlp()), source, source)
    return {name: float(value) for name, value in fit.callback_metrics.items() if "target_" in name}


def resumed():
    """Carries on from a checkpoint that one process wrote."""
    module, target = Plain(mlp(seed=1)), loader(MANY[2], batch_size=4)
    fit = trainer(aligning(target), devices=2, strategy=DDPStrategy(), max_steps=4)
    fit.fit(module, halves()[0], ckpt_path="one_process.ckpt")
    return {"state": module.net.state_dict()}


def balanced():
    labels, seen = torch.tensor([0] * 30 + [1] * 10 + [2] * 8), []

    def step(module, batch):
        seen.append(batch[0].tolist())
        return module.net(XS).sum() * 0

    source = DataLoader(TensorDataset(torch.arange(48)), 3, sampler=BalancedSampler(labels, 3))
    trainer(devices=2, strategy=DDPStrategy(), max_steps=16).fit(Plain(mlp(), step), source)
    return torch.tensor(seen), labels


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "c10d"
        return func(*args, **(kwargs or {}))


class Counting(Plain):
    def on_train_batch_start(self, *_):
        self.collectives = Collectives().__enter__()

    def on_train_batch_end(self, *_):
        self.collectives.__exit__(None, None, None)


def collectives():
    counts = []
    for callback in (pl.Callback(), DiffusionOT(halves()[1])):
        fitted(module := Counting(mlp(norm=True)), callback, halves()[0], max_steps=4)
        counts.append(module.collectives.count)
    return counts


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return (features := self.net.body(x)), self.net.head(features)


def fabric():
    fabric, pair = Fabric(accelerator="cpu", devices=2, strategy="ddp"), Pair()
    fabric.launch()
    model, optimizer = fabric.setup(pair, torch.optim.SGD(pair.parameters(), 0.1))
    xs, ys, xt = (tensor[fabric.global_rank :: 2] for tensor in (XS, YS, XT))
    alignment = exact_loss(group=dist.new_group([0, 1]))
    for _ in range(2):
        features, logits = model(torch.cat([xs, xt]))
        loss = F.cross_entropy(logits[:6], ys) + alignment(
            features[:6], ys, features[6:], logits[6:]
        )
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
    return {"state": pair.net.state_dict()}


SCENARIOS = (
    *(ddp, static_graph, unused_parameters, batch_norm, accumulation, default_loss, uneven),
    *(unequal_shards, unsharded_iterable, non_finite, groups, scores, resumed, balanced),
    *(labelled, segmentation, tagging, skipping, collectives, fabric, fsdp2, failing_together),
)

if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:]:  # a strategy that starts its own processes
        source, target = halves()
        trainer(aligning(target), devices=2, strategy=sys.argv[1]).fit(
            module := Plain(mlp()), source
        )
        torch.save(module.net.state_dict(), "launched.pt")
    else:
        dist.init_process_group("gloo")
        results = {}
        for scenario in SCENARIOS:
            try:
                results[scenario.__name__] = scenario()
            except Exception:
                results[scenario.__name__] = traceback.format_exc()
        torch.save(results, f"rank{dist.get_rank()}.pt")
