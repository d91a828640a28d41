"""timm, segmentation_models_pytorch and torchvision."""

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from timm.utils import ModelEmaV3
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3
from torchvision.models.segmentation.fcn import FCNHead

from tests.training.libraries.trial import (
    CLASSES,
    Module,
    Trial,
    image,
    pixels,
    reads,
    scene,
    through,
)


class Timm(Module):
    def __init__(self, name="test_resnet", **options):
        super().__init__()
        self.model = timm.create_model(name, num_classes=CLASSES, drop_rate=0.1, **options)

    def forward(self, x):
        return self.model(x)


class Mixed(Timm):
    def __init__(self):
        super().__init__(drop_path_rate=0.1)
        self.mixup = Mixup(0.8, 1.0, label_smoothing=0.1, num_classes=CLASSES)
        self.criterion = SoftTargetCrossEntropy()

    def training_step(self, batch, batch_idx):
        x, y = batch
        x, y = self.mixup(x, y) if self.training else (x, F.one_hot(y, CLASSES).to(x))
        return self.criterion(self(x), y)


class Averaged(Timm):
    def __init__(self):
        super().__init__("test_vit", img_size=16, patch_size=8, depth=1)
        self.ema = ModelEmaV3(self.model, decay=0.9)
        self.criterion = LabelSmoothingCrossEntropy(0.1)

    def training_step(self, batch, batch_idx):
        self.ema.update(self.model)
        x, y = batch
        return self.criterion(self(x), y)


class Pyramid(Module):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("test_resnet", features_only=True, out_indices=(1, 2))
        self.fc = nn.Linear(sum(self.backbone.feature_info.channels()), CLASSES)

    def forward(self, x):
        return self.fc(torch.cat([level.mean((2, 3)) for level in self.backbone(x)], 1))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def unet(classes, **options):
    return smp.Unet(
        "tu-test_resnet", 3, None, decoder_channels=(8, 8, 6), classes=classes, **options
    )


class Pets(Module):
    """The binary example of segmentation_models_pytorch."""

    def __init__(self):
        super().__init__()
        self.model = unet(1)
        self.register_buffer("mean", torch.full((1, 3, 1, 1), 0.5))
        self.dice = smp.losses.DiceLoss("binary", from_logits=True)
        self.bce = smp.losses.SoftBCEWithLogitsLoss()
        self.training_step_outputs = []

    def forward(self, image):
        return self.model(image - self.mean)

    def training_step(self, batch, batch_idx):
        image, mask = batch["image"], batch["mask"]
        assert mask.ndim == 4
        assert 0 <= mask.min() <= mask.max() <= 1
        logits = self(image)
        loss = self.dice(logits, mask) + self.bce(logits, mask)
        stats = smp.metrics.get_stats((logits.sigmoid() > 0.5).long(), mask.long(), mode="binary")
        self.training_step_outputs.append(stats)
        return {"loss": loss, "tp": stats[0]}

    def on_train_epoch_end(self):
        stats = map(torch.cat, zip(*self.training_step_outputs, strict=True))
        self.log("iou", smp.metrics.iou_score(*stats, reduction="micro"))
        self.training_step_outputs.clear()


def pet(index, shift):
    picture, mask = scene(index, shift, classes=2, size=16)
    return {"image": picture, "mask": mask[None].to(picture)}


def pet_pixels(module, batch):
    maps = through(module.model.segmentation_head[0], module, batch["image"])
    return *map(pixels, maps), pixels(batch["mask"])


class Streets(Module):
    def __init__(self, **options):
        super().__init__()
        self.model = unet(CLASSES, **options)
        self.dice = smp.losses.DiceLoss("multiclass", ignore_index=255)
        self.focal = smp.losses.FocalLoss("multiclass", ignore_index=255)

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0]).contiguous()
        return self.dice(logits, batch[1]) + self.focal(logits, batch[1])


def street(index, shift):
    picture, mask = scene(index, shift, size=16)
    mask[:8, :8] = 255
    return picture, mask


class Tagged(Streets):
    """A U-Net with a second head, which classifies the whole image."""

    def __init__(self):
        super().__init__(aux_params={"classes": 2, "dropout": 0.2})

    def training_step(self, batch, batch_idx):
        x, mask, tag = batch
        logits, tag_logits = self(x)
        return self.dice(logits, mask) + 0.3 * F.cross_entropy(tag_logits, tag)


def maps_of(head, stride=1):
    def read(module, batch):
        maps = through(module.get_submodule(head), module, batch[0])
        return *map(pixels, maps), batch[1][:, ::stride, ::stride].flatten()

    return read


class DeepLab(Module):
    """The criterion of torchvision's segmentation reference."""

    def __init__(self):
        super().__init__()
        stages = [nn.Sequential(nn.Conv2d(c, 8, 3, 2, 1), nn.BatchNorm2d(8)) for c in (3, 8)]
        backbone = IntermediateLayerGetter(nn.Sequential(*stages), {"0": "aux", "1": "out"})
        self.model = DeepLabV3(backbone, DeepLabHead(8, CLASSES, (2,)), FCNHead(8, CLASSES))

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        losses = {name: F.cross_entropy(out, y, ignore_index=255) for name, out in self(x).items()}
        return losses["out"] + 0.5 * losses["aux"]


U_NET = maps_of("model.segmentation_head.0")
TRIALS = {
    "timm mixup": Trial(Mixed, image, reads("model.fc")),
    "timm ema": Trial(Averaged, image, reads("model.head")),
    "timm features only": Trial(Pyramid, image, reads("fc"), bare=True),
    "binary u-net": Trial(Pets, pet, pet_pixels, ("mask",)),
    "multiclass u-net": Trial(Streets, street, U_NET),
    "u-net with tags": Trial(Tagged, lambda i, shift: (*street(i, shift), i % 2), U_NET, (1, 2)),
    "deeplab": Trial(DeepLab, street, maps_of("model.classifier.4", 4)),
}
