"""The networks of the deep experiments. Each backbone maps inputs to the features to align."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

DIGIT_FEATURES = 128
#: The width of the last layer of a ResNet, by its depth.
RESNET_FEATURES = {18: 512, 50: 2048}
BOTTLENECK = 512


def small_digit_backbone() -> nn.Sequential:
    """m-POT's network for USPS and MNIST: ``(n, 1, 28, 28)`` to ``(n, 128)``."""
    return _digit_backbone(
        _block(1, 32, kernel=5, pool=True), _block(32, 64), _block(64, 128, pool=True)
    )


def large_digit_backbone(norm: str = "layer", shrink: int = 1) -> nn.Sequential:
    """The paper's network (D.2.1): ``(n, 3, 32, 32)`` to ``(n, 128)``.

    The paper's text has ``norm="layer"``; the code of JUMBOT and m-POT has ``"batch"``.
    ``shrink`` divides both the channels of each convolution and the side of the images.
    """
    widths = [3, *(width // shrink for width in (32, 32, 64, 64, 128, 128))]
    blocks = [
        _block(widths[i], widths[i + 1], padding=1, pool=i % 2 == 1, norm=norm) for i in range(6)
    ]
    return _digit_backbone(*blocks, width=widths[-1] * (4 // shrink) ** 2)


def tiny_digit_backbone() -> nn.Sequential:
    """A network of the same kind for the bundled stand-in: ``(n, 1, 8, 8)`` to ``(n, 128)``."""
    return _digit_backbone(_block(1, 16, padding=1), _block(16, 32, pool=True), width=288)


def resnet(depth: int, pretrained: bool = True) -> nn.Module:
    """A ResNet without its last layer: ``(n, 3, h, w)`` to ``(n, RESNET_FEATURES[depth])``.

    timm downloads torchvision's ImageNet V1 weights, which the published recipes start from.
    """
    import timm  # It takes seconds to import, and only the image protocols need it.

    return timm.create_model(f"resnet{depth}.tv_in1k", pretrained=pretrained, num_classes=0)


def _digit_backbone(*blocks: nn.Module, width: int = 2048) -> nn.Sequential:
    network = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(width, DIGIT_FEATURES), nn.Sigmoid())
    return network.to(memory_format=torch.channels_last)


def _block(
    inputs: int,
    outputs: int,
    *,
    kernel: int = 3,
    padding: int = 0,
    pool: bool = False,
    norm: str = "batch",
) -> nn.Sequential:
    norms = {"batch": nn.BatchNorm2d(outputs), "layer": nn.GroupNorm(1, outputs)}
    return nn.Sequential(
        # Batch norm subtracts any bias again.
        nn.Conv2d(inputs, outputs, kernel, padding=padding, bias=norm != "batch"),
        norms[norm],
        # Max-pooling commutes with ReLU, and leaves it a quarter of the work.
        *([nn.MaxPool2d(2)] if pool else []),
        nn.ReLU(inplace=True),
    )


class PlainClassifier(LightningModule):
    """An ordinary classifier. It knows nothing of a target or of transport."""

    def __init__(
        self, backbone: nn.Module, head: nn.Module, optimizer: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.optimizer = backbone, head, optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs))

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        inputs, labels = batch
        return cross_entropy(self(inputs), labels)

    def configure_optimizers(self) -> Any:
        return self.optimizer(self)
