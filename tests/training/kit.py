"""A plain module, and the hand-written training loop that the callback must equal."""

import warnings
from copy import deepcopy
from functools import partial

import lightning.pytorch as pl
import numpy as np
import ot
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionCost, DiffusionOT, solvers
from diffot_lightning.replication.protocols.textbook import dense_diffusion

LEARNING_RATE = 0.1


def exact_loss(**overrides):
    """Equation 12, solved tightly enough to compare in float64."""
    solver = solvers.Unbalanced(0.1, 1, tol=1e-11)
    settings = {
        "cost": DiffusionCost(),
        "solver": solver,
        "feature_weight": 0.3,
        "label_weight": 0.5,
    }
    return AlignmentLoss.from_preset("diffusion-uot/digits", **settings | overrides)


def pairs(loss, labels, predictions):
    """A loss function applied to each pair by itself."""
    return torch.stack([torch.stack([loss(p[None], y[None]) for p in predictions]) for y in labels])


def term(source, classes, target, misfit=0):
    """What :func:`exact_loss` must equal, by dense matrices and POT."""
    source, target = source.double(), target.double()
    classes = None if classes is None else classes.numpy()
    walks = dense_diffusion(source.detach().numpy(), classes, target.detach().numpy(), steps=500)
    misfit = misfit + torch.zeros(len(source), len(target), dtype=torch.float64)
    cost = -0.3 * np.log(np.linalg.multi_dot(walks)) + 0.5 * misfit.detach().numpy()
    with warnings.catch_warnings(action="ignore"):
        plan = ot.sinkhorn_unbalanced(
            *map(ot.unif, cost.shape), cost, 0.1, 1, reg_type="entropy", stopThr=1e-13
        )
    distances = (source[:, None] - target).square().sum(2)
    return (torch.from_numpy(plan) * (0.3 * distances + 0.5 * misfit)).sum()


def class_term(source, labels, target, logits):
    return term(source, labels, target, -logits.double().log_softmax(1)[:, labels].T)


def domains(shape=(5,), n=12, m=10, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    xs, xt = (torch.randn(k, *shape, generator=generator, dtype=torch.float64) for k in (n, m))
    return xs, torch.arange(n) % classes, 1.5 * xt + 0.5


def loader(*tensors, batch_size=None):
    return DataLoader(TensorDataset(*tensors), batch_size or len(tensors[0]))


def whole(batch):
    """A loader of one ready-made batch, copied afresh each time."""
    return DataLoader([batch], batch_size=None, collate_fn=deepcopy)


def mlp(outputs=3, norm=False, seed=0):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh())
    net = nn.Sequential()
    net.body, net.head = body, nn.Linear(8, outputs)
    return net.double()


def classify(module, batch):
    x, y = batch
    return F.cross_entropy(module.net(x), y)


def by_hand(net, xs, ys, xt):
    """The whole loss of :func:`mlp` under :func:`classify`, each domain forwarded by itself."""
    source, target = net.body(xs), net.body(xt)
    own = F.cross_entropy(net.head(source), ys)
    return own + class_term(source, ys, target, net.head(target))


def joined_by_hand(net, xs, ys, xt):
    source, target = net.body(torch.cat([xs, xt])).split([len(xs), len(xt)])
    own = F.cross_entropy(net.head(source), ys)
    return own + class_term(source, ys, target, net.head(target))


def by_source_statistics(layers, xs, xt):
    """Both domains' outputs of a network whose batch norms go by the source's rows alone."""

    def normalise(norm, inputs):
        source, target = inputs.split([len(xs), len(xt)])
        axes = [0, *range(2, source.ndim)]
        variance, mean = torch.var_mean(source, axes, correction=0, keepdim=True)
        weight, bias = norm.weight.view(mean.shape), norm.bias.view(mean.shape)
        target = (target - mean) / (variance + norm.eps).sqrt() * weight + bias
        target = norm.act(target) if hasattr(norm, "act") else target  # as timm's have
        return torch.cat([type(norm).forward(norm, source), target])

    norms = [m for m in layers.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.forward = partial(normalise, norm)
    outputs = layers(torch.cat([xs, xt]))
    for norm in norms:
        del norm.forward
    return outputs.split([len(xs), len(xt)])


def normed_by_hand(net, xs, ys, xt):
    source, target = by_source_statistics(net.body, xs, xt)
    own = F.cross_entropy(net.head(source), ys)
    return own + class_term(source, ys, target, net.head(target))


class Plain(pl.LightningModule):
    """A module with no ``forward``, which knows nothing of the callback."""

    def __init__(self, net, step=classify):
        super().__init__()
        self.net, self.step = net, step

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.step(self, batch), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def trainer(*callbacks, package=pl, **options):
    defaults = {
        "accelerator": "cpu",
        "max_steps": 2,
        "max_epochs": -1,
        "logger": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


def aligning(target, **arguments):
    return DiffusionOT(target, **{"loss": exact_loss()} | arguments)


def descend(net, total, steps=2):
    """A copy of ``net`` after some steps of gradient descent on ``total(net)``."""
    net = deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        total(net).backward()
        optimizer.step()
    return net


def assert_same(net, expected, atol=1e-7):
    found, wanted = (list(n.state_dict().values()) for n in (net, expected))
    torch.testing.assert_close(found, wanted, atol=atol, rtol=0)


def check(net, step, source, target, total, steps=2, atol=1e-7, **arguments):
    """Fit through the callback, and compare with descending ``total`` by hand."""
    expected, callback = descend(net, total, steps), aligning(target, **arguments)
    trainer(callback, max_steps=steps).fit(Plain(net, step), source)
    assert_same(net, expected, atol)
    return callback
