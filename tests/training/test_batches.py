"""A target batch of any shape reaches the step as the source's would."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    check,
    classify,
    descend,
    domains,
    loader,
    mlp,
    normed_by_hand,
    trainer,
    whole,
)

XS, YS, XT = domains()
WRONG = torch.full((10,), 99)  # target labels that would fail if they were ever used
Pair = namedtuple("Pair", "x y")
Single = namedtuple("Single", "x")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


class Holder:
    def __init__(self, x, y):
        self.x, self.y = x, y


def texts(x):
    return [" ".join(map(repr, row)) for row in x.tolist()]


def parsed(texts):
    return torch.tensor([[float(word) for word in text.split()] for text in texts], dtype=XS.dtype)


def numbered(names):
    return torch.tensor([int(name) for name in names])


def ids(rows):
    return [f"id{row}" for row in range(rows)]


def halves(x):
    return x[:, :2].clone(), x[:, 2:].clone()


def join(*parts):
    return torch.cat(parts, 1)


BATCHES = {  # the source's batch, the target's, and how the step unpacks one
    "bare x": ((XS, YS), XT, lambda b: b),
    "(x,)": ((XS, YS), (XT,), lambda b: b),
    "(x, y)": ([XS, YS], [XT, WRONG], lambda b: b),
    "(y, x)": ((YS, XS), (XT,), lambda b: b[::-1]),
    "(x, y, id)": ((XS, YS, ids(12)), (XT, WRONG), lambda b: b[:2]),
    "dict": (
        {"id": ids(12), "x": XS, "y": YS},
        {"id": ids(10), "x": XT},
        lambda b: (b["x"], b["y"]),
    ),
    "dict, popped": ({"y": YS, "x": XS}, {"x": XT}, lambda b: (b.pop("x"), b.pop("y"))),
    "dict and bare x": ({"y": YS, "x": XS}, XT, lambda b: (b["x"], b["y"])),
    "another key": ({"y": YS, "x": XS}, {"id": ids(10), "img": XT}, lambda b: (b["x"], b["y"])),
    "(y, x) and (x, y)": ((YS, XS), (XT, WRONG), lambda b: b[::-1]),
    "own class": (Holder(XS, YS), XT, lambda b: (b.x, b.y)),
    "list of rows": ((list(XS), YS), list(XT), lambda b: (torch.stack(b[0]), b[1])),
    "NumPy": (
        {"id": YS + 5, "x": XS, "y": YS},
        XT,
        lambda b: (torch.tensor(b["x"].numpy()), b["y"]),
    ),
    "text": ({"y": YS, "t": texts(XS)}, texts(XT), lambda b: (parsed(b["t"]), b["y"])),
    "labels as text": (
        (XS, [*map(str, YS.tolist())]),
        (XT, ids(10)),
        lambda b: (b[0], numbered(b[1])),
    ),
    "tuple and dict": ((XS, YS), {"image": XT}, lambda b: b),
    "named tuple": (Pair(XS, YS), Single(XT), lambda b: (b.x, b.y)),
    "dataclass": (Record(XS, YS), XT, lambda b: (b.x, b.y)),
    "two inputs": ((*halves(XS), YS), halves(XT), lambda b: (join(*b[:2]), b[2])),
    "nested inputs": ((halves(XS), YS), halves(XT), lambda b: (join(*b[0]), b[1])),
    "dict of inputs": (({"x": XS}, YS), {"x": XT}, lambda b: (b[0]["x"], b[1])),
    "scaled in place": ((XS * 4, YS), XT * 4, lambda b: (b[0].div_(4), b[1])),
}


@pytest.mark.parametrize(("norm", "total"), [(False, by_hand), (True, normed_by_hand)])
@pytest.mark.parametrize("kind", BATCHES)
def test_structures(kind, norm, total):
    source, target, unpack = BATCHES[kind]

    def step(module, batch):
        return classify(module, unpack(batch))

    check(mlp(norm=norm), step, whole(source), whole(target), lambda n: total(n, XS, YS, XT))


class Hooked(Plain):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        batch["x"] = batch["x"] - 1
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["x"] * 2, batch["y"]


def test_the_target_goes_through_the_transfer_hooks_once():
    net = mlp()
    expected = descend(net, lambda net: by_hand(net, 2 * (XS - 1), YS, 2 * (XT - 1)))
    trainer(aligning(whole({"x": XT}))).fit(Hooked(net), whole({"x": XS, "y": YS}))
    assert_same(net, expected)


def test_the_step_never_sees_the_targets_labels():
    seen = []

    def step(module, batch):
        seen.append(int(batch[1].max()))
        return classify(module, batch)

    trainer(aligning(loader(XT, WRONG))).fit(Plain(mlp(), step), loader(XS, YS))
    assert len(seen) >= 4
    assert max(seen) == 2


def test_a_bare_data_set_takes_the_sources_batch_size_and_collation():
    def collate(items):
        return 2 * torch.stack([x for x, _ in items]), torch.stack([y for _, y in items])

    source = DataLoader(TensorDataset(XS[:10], YS[:10]), 10, collate_fn=collate)
    target = TensorDataset(XT, WRONG)
    check(mlp(), classify, source, target, lambda net: by_hand(net, 2 * XS[:10], YS[:10], 2 * XT))

    callback = aligning(XT)
    trainer(callback).fit(Plain(mlp()), loader(XS, YS, batch_size=4))
    assert callback.plan.matrix.shape == (4, 4)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ({"x": XS, "y": YS}, {"left": XT, "right": -XT}, r"reads batch\['x'\].*target="),
        ({"x": XS, "z": XS.clone(), "y": YS}, {"x": XT, "w": XT}, r"reads batch\['z'\].*target="),
        ({"x": XS, "z": XS.clone(), "y": YS}, {"x": XT}, r"reads batch\['z'\].*target="),
    ],
)
def test_an_input_that_the_target_lacks_is_never_filled_from_the_source(source, target, message):
    def step(module, batch):
        return F.cross_entropy(module.net(batch["x"] + batch.get("z", 0)), batch["y"])

    with pytest.raises(ValueError, match=message):
        trainer(aligning(whole(target))).fit(Plain(mlp(), step), whole(source))
