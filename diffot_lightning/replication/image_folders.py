"""Image data sets as people have them: ``domain/class/image`` folders, with or without lists."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
from torchvision.datasets.folder import IMG_EXTENSIONS

_SUFFIXES = {
    *IMG_EXTENSIONS,
    ".apng",
    ".avif",
    ".gif",
    ".jfif",
    ".jp2",
    ".jpe",
    ".pbm",
    ".pnm",
    ".tga",
}


@dataclass(frozen=True)
class Domains:
    """Several domains over one list of classes.

    Attributes
    ----------
    classes : list of str
        Class names, sorted. A label is a position in this list.
    inputs : dict
        For each domain, its image paths, or an ``(n, d)`` array of features.
    labels : dict
        For each domain, an ``(n,)`` array.
    """

    classes: list[str]
    inputs: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]


def plain(name: str) -> str:
    """One spelling for ``Real World``, ``Real_World`` and ``real-world``."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def spelt_once(domains: Iterable[str], place: Path) -> dict[str, str]:
    """Each domain by its plain name. Two spellings may be one domain or two, so are refused."""
    found: dict[str, str] = {}
    for name in domains:
        if (other := found.setdefault(plain(name), name)) != name:
            raise ValueError(
                f"{place} has both the domains {other!r} and {name!r}. Merge them if they are "
                "one, or give one of them another name."
            )
    return found


def read_domains(root: Path, names: tuple[str, ...] = ()) -> Domains:
    """Read the named domains under ``root``, or all of them.

    A domain with a list, ``<domain>.txt`` or ``<domain>/image_list.txt``, holds the images in that
    list. Any other holds all the images in its class folders. Classes are matched by name, and
    domains whose classes differ are an error.
    """
    entries = {plain(entry.name): entry for entry in visible(root)}
    spellings = spelt_once((entry.name for entry in visible(root) if entry.is_dir()), root)
    folders = {name: root / spelling for name, spelling in spellings.items()}
    if missing := [name for name in names if name not in folders]:
        raise FileNotFoundError(f"{root} needs a folder for each of {missing}: {list(folders)}.")
    found = {}
    for name in names or folders:
        lists = [entries.get(f"{name}.txt"), folders[name] / "image_list.txt"]
        listing = next((path for path in lists if path and path.exists()), None)
        found[name] = read_list(listing) if listing else read_folder(folders[name])
    found = {name: images for name, images in found.items() if images or names}
    if len(found) < 2 or not all(found.values()):
        raise ValueError(
            f"{root} has images for {[name for name in found if found[name]]}, but it needs two "
            "domains or more, laid out as <domain>/<class>/<image>."
        )

    classes = {name: set(images.values()) for name, images in found.items()}
    every = sorted(set().union(*classes.values()))
    if lacking := {
        name: sorted({*every} - own) for name, own in classes.items() if own != {*every}
    }:
        raise ValueError(
            f"The domains in {root} have different classes. Each lacks these: {lacking}. "
            "Rename the class folders to match, or remove those that are not shared."
        )
    inputs, labels = {}, {}
    for name, images in found.items():
        paths = sorted(images, key=lambda path: (images[path], path.name))
        inputs[name] = np.array([str(path) for path in paths])
        labels[name] = np.searchsorted(every, [images[path] for path in paths])
    return Domains(every, inputs, labels)


def read_folder(folder: Path) -> dict[Path, str]:
    """Each image under a domain's folder, with the name of its class."""
    folders = [entry for entry in visible(folder) if entry.is_dir()]
    if [plain(entry.name) for entry in folders] == ["images"]:
        return read_folder(folders[0])
    return {image: plain(entry.name) for entry in folders for image in _images(entry)}


def read_list(listing: Path) -> dict[Path, str]:
    """Each image in a list of ``path label`` lines, with the name of its class.

    Paths start from the list's folder. A class is named after the folder that holds its images,
    so lists that number their classes differently still agree. If the folders do not follow the
    labels, the class is named after its label.
    """
    locate = cache(_locate)
    labels: dict[Path, int] = {}
    for number, (name, label) in parse_list(listing).items():
        image = locate(listing.parent, name.parent) / name.name
        if not image.is_file():
            raise FileNotFoundError(
                f"Line {number} of {listing} names {name}, but {image} does not exist. Paths "
                "start from the list's folder; delete the list to read the class folders instead."
            )
        if labels.setdefault(image, label) != label:
            raise ValueError(f"Line {number} of {listing} gives {name} a second label, {label}.")
    pairs = {(plain(image.parent.name), label) for image, label in labels.items()}
    by_folder = len(pairs) == len(dict(pairs)) == len(set(labels.values()))
    return {
        image: plain(image.parent.name) if by_folder else str(label)
        for image, label in labels.items()
    }


def parse_list(listing: Path) -> dict[int, tuple[PurePosixPath, int]]:
    """The path and the label on each line of a list, by line number. Paths may hold spaces."""
    entries = {}
    for number, line in enumerate(listing.read_text(encoding="utf-8-sig").splitlines(), start=1):
        if match := re.fullmatch(r"(.+?)\s+(\d+)", line.strip()):
            entries[number] = PurePosixPath(match[1].replace("\\", "/")), int(match[2])
        elif line.strip():
            raise ValueError(
                f"Line {number} of {listing} is {line!r}. Each line must be a path, a space and "
                "a class number, such as 'Art/Drill/00014.jpg 0'."
            )
    if not entries:
        raise ValueError(f"{listing} is empty. Delete it to read the class folders instead.")
    return entries


def _locate(start: Path, folder: PurePosixPath) -> Path:
    """Follow ``folder`` from ``start``, allowing other spellings and an extra ``images`` level."""
    if (start / folder).is_dir() or not start.is_dir():
        return start / folder
    first, *rest = folder.parts
    children = {plain(entry.name): entry for entry in visible(start) if entry.is_dir()}
    if plain(first) in children:
        return _locate(children[plain(first)], PurePosixPath(*rest))
    return _locate(children["images"], folder) if "images" in children else start / folder


def visible(folder: Path) -> list[Path]:
    """A folder's entries, without the hidden ones and what macOS adds to an archive."""
    return sorted(
        entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))
    )


def _images(folder: Path) -> Iterator[Path]:
    for entry in visible(folder):
        if entry.suffix.lower() in _SUFFIXES:
            yield entry
        elif entry.is_dir():
            yield from _images(entry)
