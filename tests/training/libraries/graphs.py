"""PyTorch Geometric."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GCNConv, GINConv, global_add_pool

from tests.training.libraries.trial import BATCH, CLASSES, Module, Trial, through


def graph(nodes, shift, y):
    edges = torch.randint(nodes, (2, 3 * nodes))
    return Data(x=torch.randn(nodes, 6) + shift, edge_index=edges, y=y)


class GIN(Module):
    def __init__(self):
        super().__init__()
        self.conv = GINConv(MLP([6, 12, 12]))
        self.classifier = MLP([12, 10, CLASSES], norm="batch_norm", dropout=0.5)

    def forward(self, data):
        x = self.conv(data.x, data.edge_index).relu()
        return self.classifier(global_add_pool(x, data.batch))

    def training_step(self, data, batch_idx):
        loss = F.cross_entropy(self(data), data.y)
        self.log("train_loss", loss, on_epoch=True, batch_size=data.num_graphs)
        return loss


def molecule(index, shift):
    return graph(4 + index % 4, shift, torch.tensor([index % CLASSES]))


def whole_graphs(module, data):
    return *through(module.classifier.lins[1], module, data), data.y


class GCN(Module):
    """The introduction's network, whose last layer is a convolution."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(6, 12), GCNConv(12, CLASSES)

    def forward(self, data):
        x = F.dropout(self.conv1(data.x, data.edge_index).relu(), training=self.training)
        return F.log_softmax(self.conv2(x, data.edge_index), dim=1)

    def training_step(self, data, batch_idx):
        return F.nll_loss(self(data)[data.train_mask], data.y[data.train_mask])


class Nodes(Module):
    def __init__(self):
        super().__init__()
        self.conv, self.classifier = GCNConv(6, 12), nn.Linear(12, CLASSES)

    def forward(self, data):
        return self.classifier(self.conv(data.x, data.edge_index).tanh())

    def training_step(self, data, batch_idx):
        return F.cross_entropy(self(data)[data.train_mask], data.y[data.train_mask])


def citations(index, shift):
    data = graph(nodes := 30 + 6 * shift, shift, torch.arange(nodes) % CLASSES)
    data.train_mask = torch.arange(nodes) % 2 == 0
    return data


def nodes_at(head):
    def read(module, data):
        labels = data.y.where(data.train_mask, -100)
        return *through(module.get_submodule(head), module, data), labels

    return read


one_graph = partial(Trial, item=citations, labels=("y", "train_mask"), loader=DataLoader, rows=1)
TRIALS = {
    "gin": Trial(
        GIN, molecule, whole_graphs, ("y",), partial(DataLoader, batch_size=BATCH), bare=True
    ),
    "gcn": one_graph(GCN, read=nodes_at("conv2")),
    "gcn with a linear head": one_graph(Nodes, read=nodes_at("classifier")),
}
