import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

from diffot_lightning.replication.chapters import segmentation
from diffot_lightning.replication.datasets import segmentation as segmentation_tasks
from diffot_lightning.replication.datasets.segmentation import IGNORED, Images
from diffot_lightning.replication.protocols.segmentation import dice


def test_dice_is_the_mean_f1_of_the_scored_pixels_without_the_background():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, 4, 6, 6, generator=generator)
    classes = torch.randint(4, (5, 6, 6), generator=generator)
    classes[:, :2] = IGNORED

    true, found = classes[:, 2:].flatten(), logits.argmax(1)[:, 2:].flatten()
    expected = 100 * f1_score(true, found, labels=[1, 2, 3], average="macro")
    assert dice(nn.Identity(), Images(logits, classes)) == pytest.approx(expected, abs=0.01)


def test_retinas_are_split_by_person_and_scored_inside_the_field_of_view(tmp_path):
    names = ["01_test", "21_training", "Image_07L", "Image_07R", "Image_08L", "Image_08R"]
    view = np.tile([[True, False]], (6, 2, 1))
    (tmp_path / "shifts").mkdir()
    np.savez(
        tmp_path / "shifts/retina_vessels.npz",
        X=np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1).repeat(2, 1).repeat(2, 2).repeat(3, 3),
        y=np.ones((6, 2, 2), np.uint8),
        fov=view,
        image=names,
        domain=["drive"] * 2 + ["chase"] * 4,
    )

    def rows(images):
        return (255 * images.pixels[:, 0, 0, 0]).round().tolist()

    drive, chase = segmentation_tasks.load(tmp_path, "DRIVE→CHASE")
    assert (rows(drive.train), rows(drive.test)) == ([1], [0])
    assert (rows(chase.train), rows(chase.test)) == ([2, 3], [4, 5])
    assert chase.test.classes[0].tolist() == [[1, IGNORED]] * 2


def test_stand_in_scenes_are_never_recorded():
    with pytest.raises(ValueError, match="never recorded"):
        segmentation.run("quick", record=True)
