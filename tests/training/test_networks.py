"""The callback finds the features and the head of any network."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.training.kit import (
    Plain,
    aligning,
    by_hand,
    by_source_statistics,
    check,
    class_term,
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
SOURCE, TARGET = loader(XS, YS), loader(XT)


def no_dropout(net):
    for module in net.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    return net.double()


def tapped(net, head, *inputs, **named):
    """The head's input and output, by an ordinary hook."""
    seen = []
    with net.get_submodule(head).register_forward_hook(lambda _, x, z: seen.extend([x[0], z])):
        net(*inputs, **named)
    return seen


def vision(name):
    import timm
    from torchvision import models

    if name == "torchvision resnet":
        return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3), "fc"
    if name == "torchvision mobilenet":
        return models.mobilenet_v2(num_classes=3, width_mult=0.25), "classifier.1"
    if name == "torchvision vit":
        net = models.VisionTransformer(32, 16, 1, 2, 16, 32, num_classes=3)
        nn.init.normal_(net.heads.head.weight)
        return net, "heads.head"
    options = {"img_size": 32} if "vit" in name else {}
    net = timm.create_model(name, num_classes=3, **options)
    return net, net.default_cfg["classifier"]


@pytest.mark.parametrize(
    "name",
    [
        *("torchvision resnet", "torchvision mobilenet", "torchvision vit"),
        *("test_efficientnet", "test_convnext", "test_vit"),
    ],
)
def test_torchvision_and_timm(name):
    torch.manual_seed(0)
    net, head = vision(name)
    xs, ys, xt = domains((3, 32, 32), n=6, m=5)

    def total(net):
        seen = []
        with net.get_submodule(head).register_forward_hook(lambda _, x, z: seen.extend([x[0], z])):
            by_source_statistics(net, xs, xt)
        features, logits = seen
        own = F.cross_entropy(logits[:6], ys)
        return own + class_term(features[:6], ys, features[6:], logits[6:])

    # The second step is the first in one call. The rate is 0 until then, as a new network's
    # gradients are so large that a second step would only compare rounding errors.
    expected, module = descend(no_dropout(net), total, 1), Plain(net)
    optimizer = module.configure_optimizers()
    rates = {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, float), "interval": "step"}
    module.configure_optimizers = lambda: ([optimizer], [rates])
    trainer(aligning(loader(xt))).fit(module, loader(xs, ys))
    for found, wanted in zip(net.parameters(), expected.parameters(), strict=True):
        assert torch.dist(found, wanted) < 1e-5 * (1 + wanted.norm())


def test_a_hugging_face_classifier_on_sequences_of_different_lengths():
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, intermediate_size=8, num_labels=3, **sizes)
    config.initializer_range, config.attention_probs_dropout_prob = 0.5, 0.0
    net = no_dropout(BertForSequenceClassification(config))

    def texts(rows, length):
        mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
        return {"input_ids": torch.randint(20, (rows, length)), "attention_mask": mask.long()}

    source, target = texts(12, 7), texts(9, 4)

    def total(net):
        alignment = class_term(
            tapped(net, "classifier", **source)[0], YS, *tapped(net, "classifier", **target)
        )
        return net(**source, labels=YS).loss + alignment

    batches = whole(BatchEncoding(source | {"labels": YS})), whole(BatchEncoding(target))
    check(net, lambda module, batch: module.net(**batch).loss, *batches, total)


def test_an_eeg_convnet_with_a_convolution_for_a_head():
    torch.manual_seed(0)
    body = nn.Sequential(
        *(nn.Conv2d(1, 4, (1, 5)), nn.BatchNorm2d(4), nn.Conv2d(4, 8, (6, 1), groups=4)),
        *(nn.BatchNorm2d(8), nn.ELU(), nn.AvgPool2d((1, 4))),
    )
    net = nn.Sequential(body, nn.Conv2d(8, 3, (1, 4)), nn.Flatten(), nn.LogSoftmax(1)).double()
    xs, ys, xt = domains((1, 6, 20))

    def step(module, batch):
        return F.nll_loss(module.net(batch[0]), batch[1])

    def total(net):
        features = torch.cat(by_source_statistics(net[0], xs, xt))
        logits, flat = net[1:](features), features.flatten(1)
        return F.nll_loss(logits[:12], ys) + class_term(flat[:12], ys, flat[12:], logits[12:])

    check(net, step, loader(xs, ys), loader(xt), total)


def test_a_frozen_backbone_trains_its_head_by_the_label_term():
    net = mlp()
    net.body.requires_grad_(False)
    check(net, classify, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT))


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_features_are_taken_before_dropout(inplace, norm):
    plain = mlp(norm=norm)
    net = nn.Sequential(plain.body[:2], nn.Dropout(0.5, inplace), nn.Flatten(), plain.head)

    expected = by_source_statistics(net[0], XS, XT)
    for whole_network in (True, False):
        module = Plain(net if whole_network else Parted(net[:2], net[2:]))
        module.configure_optimizers = lambda: torch.optim.SGD(net.parameters(), 0)
        trainer(callback := aligning(whole(XT))).fit(module, SOURCE)
        found = callback.alignment.domains
        torch.testing.assert_close((found.source, found.target), expected)


class Parted(nn.Module):
    """Keeps its features, so that only its first part can take both domains at once."""

    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        self.features = self.first(x)
        return self.second(self.features)


@pytest.mark.parametrize("norm", [False, True])
def test_a_projection_head_and_a_teacher_after_the_classifier_never_see_the_target(norm):
    net = nn.ModuleDict(mlp(norm=norm).named_children())
    net["projection"] = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)).double()
    net["teacher"] = mlp(seed=1).requires_grad_(False)

    def own(net, features, x, y):
        logits = net.head(features)
        extra = net.projection(features)[:, 0].exp().mean() + F.mse_loss(logits, net.teacher(x))
        return F.cross_entropy(logits, y) + extra

    def total(net):
        source, target = by_source_statistics(net.body, XS, XT)
        return own(net, source, XS, YS) + class_term(source, YS, target, net.head(target))

    def step(module, batch):
        return own(module.net, module.net.body(batch[0]), *batch)

    check(net, step, SOURCE, TARGET, total)


def test_an_auxiliary_head_scored_first_is_not_taken_for_the_head():
    net = nn.ModuleDict(mlp(norm=True).named_children())
    net["auxiliary"] = nn.Linear(5, 3).double()

    def step(module, batch):
        auxiliary, logits = (
            module.net.auxiliary(batch[0]),
            module.net.head(module.net.body(batch[0])),
        )
        return 0.3 * F.cross_entropy(auxiliary, batch[1]) + F.cross_entropy(logits, batch[1])

    def total(net):
        return 0.3 * F.cross_entropy(net.auxiliary(XS), YS) + normed_by_hand(net, XS, YS, XT)

    check(net, step, SOURCE, TARGET, total)


def test_a_cosine_classifier_that_is_no_module():
    def logits(net, x):
        return 4 * F.linear(F.normalize(net.body(x)), F.normalize(net.head.weight))

    def step(module, batch):
        return F.cross_entropy(logits(module.net, batch[0]), batch[1])

    def total(net):
        alignment = class_term(net.body(XS), YS, net.body(XT), logits(net, XT))
        return F.cross_entropy(logits(net, XS), YS) + alignment

    check(mlp(), step, SOURCE, TARGET, total)
    check(mlp(), step, SOURCE, TARGET, total, features="net.body")


def test_forward_may_be_called_directly():
    def step(module, batch):
        return F.cross_entropy(module.net.head.forward(module.net.body.forward(batch[0])), batch[1])

    check(mlp(), step, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT), features="net.body")


def test_a_backbone_called_twice_aligns_its_first_call_and_says_so():
    def step(module, batch):
        return classify(module, batch) + module.net.body(-batch[0]).mean()

    def total(net):
        return by_hand(net, XS, YS, XT) + net.body(-XS).mean()

    with pytest.warns(UserWarning, match="more than once"):
        check(mlp(), step, SOURCE, TARGET, total, features="net.body")


def test_a_copy_made_inside_the_step_runs_its_own_weights():
    copies = []

    def step(module, batch):
        loss = classify(module, batch)
        copies.append((deepcopy(module.net), module.net(XS).detach()))
        return loss

    check(mlp(), step, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT))
    torch.testing.assert_close(copies[0][0](XS), copies[0][1])


def checkpointed(part, reentrant):
    def step(module, batch):
        x = batch[0].clone().requires_grad_()
        if part == "whole":
            return F.cross_entropy(checkpoint(module.net, x, use_reentrant=reentrant), batch[1])
        features = checkpoint(module.net.body, x, use_reentrant=reentrant)
        return F.cross_entropy(module.net.head(features), batch[1])

    return step


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["whole", "body"])
def test_activation_checkpointing(part, reentrant):
    step = checkpointed(part, reentrant)
    check(mlp(), step, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT))


@pytest.mark.parametrize(
    ("norm", "part", "reentrant", "fix"),
    [
        (True, "body", True, "forward='separate'"),
        (True, "whole", False, "forward='separate'"),
    ],
)
def test_checkpoints_that_would_give_wrong_gradients_are_refused(norm, part, reentrant, fix):
    with pytest.raises(RuntimeError, match=fix):
        trainer(aligning(TARGET)).fit(Plain(mlp(norm=norm), checkpointed(part, reentrant)), SOURCE)
