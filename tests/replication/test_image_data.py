import numpy as np
import pytest
from PIL import Image

from diffot_lightning.replication.image_data import Images, read_features
from diffot_lightning.replication.image_folders import read_domains

GREY = np.random.default_rng(0).integers(256, size=(32, 48), dtype=np.uint8)


def on_its_side(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257).save),
        ("deep.tif", Image.fromarray(GREY.astype(np.int32) * 257).save),
        ("float.tif", Image.fromarray(GREY / np.float32(255)).save),
        ("ink.png", Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])).save),
        ("palette.gif", Image.fromarray(GREY).save),
        ("turned.png", on_its_side),
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(tmp_path, name, save):
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    save(tmp_path / name)
    images = Images(np.array([tmp_path / "plain.png", tmp_path / name]), None, "centre", 28)
    np.testing.assert_allclose(images[1], images[0], atol=0.02)


def test_every_usual_suffix_is_read_and_a_domain_spelt_twice_is_refused(tmp_path):
    for domain in ("Real World", "art"):
        (tmp_path / domain / "cat").mkdir(parents=True)
        for name in ("a.JFIF", "b.gif", "c.jpe", "d.tga"):
            Image.fromarray(GREY).save(tmp_path / domain / "cat" / name)
    assert len(read_domains(tmp_path).inputs["art"]) == 4
    (tmp_path / "real_world").mkdir()
    domain = ["Real World", "real_world"]
    np.savez(tmp_path / "f.npz", features=np.ones((2, 3)), y=[0, 0], classes=["cat"], domain=domain)
    for read, path in (read_domains, tmp_path), (read_features, tmp_path / "f.npz"):
        with pytest.raises(ValueError, match="'Real World' and 'real_world'"):
            read(path)
