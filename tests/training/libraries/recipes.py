"""Templates and recipes that need no model library."""

from copy import deepcopy

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from torch import nn
from torchmetrics import Accuracy, MeanMetric

from tests.training.libraries.trial import CLASSES, Module, Trial, batches, reads, through, vector


def body(inputs=6):
    return nn.Sequential(nn.Linear(inputs, 10), nn.BatchNorm1d(10), nn.Tanh(), nn.Dropout(0.1))


def network():
    return nn.Sequential(body(), nn.Linear(10, CLASSES))


class Template(pl.LightningModule):
    """In the manner of lightning-hydra-template."""

    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="net")
        self.net, self.criterion = net, nn.CrossEntropyLoss()
        self.train_acc, self.train_loss = Accuracy("multiclass", num_classes=CLASSES), MeanMetric()

    def forward(self, x):
        return self.net(x)

    def model_step(self, batch):
        x, y = batch
        logits = self.forward(x)
        return self.criterion(logits, y), logits.argmax(1), y

    def training_step(self, batch, batch_idx):
        loss, predictions, y = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(predictions, y)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.model_step(batch)[0])

    def configure_optimizers(self):
        return {"optimizer": self.hparams.optimizer(params=self.trainer.model.parameters())}


def template():
    optimizer = {"_target_": "torch.optim.Adam", "_partial_": True, "lr": 1e-3}
    net = {"_target_": network}
    return instantiate({"_target_": Template, "net": net, "optimizer": optimizer})


class Splits(pl.LightningDataModule):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def train_dataloader(self):
        return batches(self.items)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(self.items, len(self.items))


def record(index, shift):
    numbers = torch.randn(4) + shift
    numbers[index % 4] = torch.nan
    return {
        "id": f"row {index}",
        "continuous": numbers,
        "categorical": torch.randint(5, (2,)),
        "target": torch.tensor(index % 2.0),
        "weight": 1 + torch.rand(()),
    }


class Tabular(Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(5, 2) for _ in range(2))
        self.fill = nn.Parameter(torch.zeros(4))
        self.body, self.head = body(12), nn.Linear(10, 1)

    def forward(self, batch):
        missing = batch["continuous"].isnan()
        numbers = torch.where(missing, self.fill, batch["continuous"])
        codes = [embed(batch["categorical"][:, i]) for i, embed in enumerate(self.embeddings)]
        return self.head(self.body(torch.cat([numbers, missing, *codes], 1))).squeeze(-1)

    def training_step(self, batch, batch_idx):
        losses = F.binary_cross_entropy_with_logits(self(batch), batch["target"], reduction="none")
        return (losses * batch["weight"]).mean()


def records(module, batch):
    return *through(module.head, module, batch), batch["target"][:, None]


class Student(Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)


class FixMatch(Student):
    def training_step(self, batch, batch_idx):
        (x, y), (weak, strong) = batch["labelled"], batch["unlabelled"]
        logits, weak, strong = self(torch.cat([x, weak, strong])).chunk(3)
        confidence, guesses = weak.detach().softmax(1).max(1)
        consistency = F.cross_entropy(strong, guesses, reduction="none") * (confidence > 0.4)
        return F.cross_entropy(logits, y) + consistency.mean()


class MeanTeacher(Student):
    def __init__(self):
        super().__init__()
        self.teacher = deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        (x, y), (weak, strong) = batch["labelled"], batch["unlabelled"]
        for mean, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mean.data.mul_(0.9).add_(weight.data, alpha=0.1)
        with torch.no_grad():
            guesses = self.teacher(weak).softmax(1)
        consistency = F.mse_loss(self(strong).softmax(1), guesses)
        return F.cross_entropy(self(x), y) + consistency


def with_unlabelled(items):
    views = [(x + 0.1 * torch.randn(6), x + torch.randn(6)) for x, _ in items]
    return {"labelled": batches(items), "unlabelled": batches(views)}


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CLASSES, 10))

    def forward(self, features, labels=None):
        cosine = F.linear(F.normalize(features), F.normalize(self.weight))
        if labels is None:
            return 8 * cosine
        widened = (cosine.clamp(-0.999, 0.999).acos() + 0.3).cos()
        return 8 * torch.where(F.one_hot(labels, CLASSES).bool(), widened, cosine)


class ArcFace(Module):
    """The head needs the labels to give its logits, and the target has none."""

    def __init__(self):
        super().__init__()
        self.body, self.head = body(), Margin()

    def forward(self, x, y=None):
        return self.head(self.body(x), y)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x, y), y)


class TwoTasks(Module):
    """Each task is weighted by its learnt uncertainty."""

    def __init__(self):
        super().__init__()
        self.body, self.kind, self.age = body(), nn.Linear(10, CLASSES), nn.Linear(10, 1)
        self.log_variances = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        features = self.body(x)
        return self.kind(features), self.age(features)[:, 0]

    def training_step(self, batch, batch_idx):
        x, kind, age = batch
        logits, years = self(x)
        losses = torch.stack([F.cross_entropy(logits, kind), F.mse_loss(years, age)])
        return (losses * (-self.log_variances).exp() + self.log_variances).sum()


TRIALS = {
    "hydra template": Trial(template, vector, reads("net.1"), source=Splits),
    "tabular": Trial(Tabular, record, records, ("target", "weight")),
    "fixmatch": Trial(FixMatch, vector, reads("net.1"), source=with_unlabelled),
    "mean teacher": Trial(MeanTeacher, vector, reads("net.1"), source=with_unlabelled),
    "arcface": Trial(ArcFace, vector, reads("head"), label_term=False),
    "two tasks": Trial(
        TwoTasks, lambda i, shift: (*vector(i, shift), torch.rand(())), reads("kind"), (1, 2)
    ),
}
