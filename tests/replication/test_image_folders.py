import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from diffot_lightning.replication.image_data import Images, frozen_features, read_features
from diffot_lightning.replication.image_folders import parse_list, read_domains

SHADES = {"Alarm_Clock": 40, "Bed": 120, "Drill": 200}


def write(root, domain, rename=str, name="{}.jpg", mode="RGB"):
    """Two images of each class, in the class's own shade of grey."""
    for label, shade in SHADES.items():
        folder = root / domain / rename(label)
        folder.mkdir(parents=True)
        for number in range(2):
            image = Image.new("L", (12, 10), shade).convert(mode)
            image.save(folder / name.format(number), "PNG")


def assert_reads_as_clean(root):
    domains = read_domains(root)
    assert domains.classes == ["alarm_clock", "bed", "drill"]
    assert list(domains.inputs) == ["art", "real_world"]
    for name, paths in domains.inputs.items():
        assert domains.labels[name].tolist() == [0, 0, 1, 1, 2, 2]
        for pixels, label in Images(paths, domains.labels[name], "centre", 7):
            shade = list(SHADES.values())[label] / 255
            expected = (shade - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
                [0.229, 0.224, 0.225]
            )
            torch.testing.assert_close(pixels, expected[:, None, None].expand(3, 7, 7))


@pytest.mark.parametrize(
    ("domain", "options"),
    [
        ("Real_World", {}),
        ("Real World", {"rename": lambda name: name.replace("_", " "), "name": "my photo {}.JPG"}),
        ("Real_World/images", {"rename": str.lower, "mode": "L"}),
        ("real-world", {"name": "{}.png", "mode": "RGBA"}),
    ],
)
def test_folders_as_people_have_them(tmp_path, domain, options):
    write(tmp_path, "Art")
    write(tmp_path, domain, **options)
    for litter in ("Art/.DS_Store", "Art/Bed/._0.jpg", "Art/Bed/Thumbs.db", "Art/.cache/0.jpg",
                   "__MACOSX/Art/0.jpg", "notes/readme.txt", "ImageInfo.csv"):  # fmt: skip
        (tmp_path / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / litter).write_text("not an image")
    assert_reads_as_clean(tmp_path)


@pytest.mark.parametrize(
    ("listing", "line", "start"),
    [
        ("Real_World.txt", "Real_World/{}/a {}.jpg {}\n", ""),
        ("Real World.txt", "Real World\\{}\\a {}.jpg\t{} \r\n\r\n", "\ufeff"),
        ("Real World/image_list.txt", "./{}/a {}.jpg {}\n", "\n"),
    ],
)
def test_lists_as_people_have_them(tmp_path, listing, line, start):
    write(tmp_path, "Art")
    write(tmp_path, "Real World/images", name="a {}.jpg")
    Image.new("L", (9, 9)).save(tmp_path / "Real World/images/Bed/unlisted.jpg")
    numbered = enumerate(["Drill", "Alarm_Clock", "Bed"])  # as in the real lists, not alphabetical
    lines = [line.format(name, number, label) for label, name in numbered for number in range(2)]
    (tmp_path / listing).write_bytes((start + "".join(lines)).encode())
    assert_reads_as_clean(tmp_path)


def test_domains_whose_classes_differ_are_not_renumbered(tmp_path):
    write(tmp_path, "Art")
    write(tmp_path, "Clipart", rename=lambda name: name.replace("Bed", "Sofa"))
    with pytest.raises(ValueError, match=r"'art': \['sofa'\], 'clipart': \['bed'\]"):
        read_domains(tmp_path)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("Art/Bed/1.jpg", "Line 2 .* a class number"),
        ("Art/Bed/7.jpg 0", "Line 2 .* does not exist"),
        ("Art/Bed/0.jpg 1", "Line 2 .* a second label"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, error):
    write(tmp_path, "Art")
    (tmp_path / "Art.txt").write_text(f"Art/Bed/0.jpg 0\n{line}\n")
    with pytest.raises((ValueError, FileNotFoundError), match=error):
        read_domains(tmp_path)


def test_an_empty_list_does_not_drop_its_domain(tmp_path):
    for domain in ("Art", "Clipart", "Product"):
        write(tmp_path, domain)
    (tmp_path / "Art.txt").touch()
    with pytest.raises(ValueError, match=r"Art\.txt is empty"):
        read_domains(tmp_path)


def test_the_real_lists(data_dir, tmp_path):
    zipfile.ZipFile(data_dir / "image_lists_no_images.zip").extractall(tmp_path)
    home = [row for path in tmp_path.glob("office_home/*") for row in parse_list(path).values()]
    assert len(home) == 15_588
    assert len({(path.parent.name, label) for path, label in home}) == 65
    visda = parse_list(tmp_path / "visda2017/validation/image_list.txt").values()
    assert Counter(label for _, label in visda)[3] == 10_401  # cars, by VisDA's own count
    assert len(visda) == 55_388


def test_features_are_cached_until_an_image_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))
    write(tmp_path / "data", "Art")
    write(tmp_path / "data", "Clipart")
    domains, built = read_domains(tmp_path / "data"), []

    def features():
        return frozen_features(domains, lambda: built.append(1) or torch.nn.Flatten(), "flat", 7)

    first = features().inputs["art"]
    np.testing.assert_array_equal(features().inputs["art"], first)
    assert len(built) == 2
    Image.new("L", (9, 9)).save(Path(domains.inputs["art"][0]))
    assert (features().inputs["art"] != first).any(axis=1).tolist() == [True] + [False] * 5
    assert len(built) == 3


def test_a_file_of_features_needs_every_class_in_every_domain(tmp_path):
    arrays = {"features": np.eye(3), "y": [0, 1, 0], "domain": list("aab"), "classes": list("xy")}
    np.savez(tmp_path / "features.npz", **arrays)
    with pytest.raises(ValueError, match=r"'b' has the labels \[0\]"):
        read_features(tmp_path / "features.npz")
