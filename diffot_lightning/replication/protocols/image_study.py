"""One study of the ResNet-50 recipe, from a notebook's parameters to a table of runs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.datasets.tables import OFFICE_31
from diffot_lightning.replication.image_data import (
    frozen_features,
    read_features,
    simulated_features,
    unpacked,
)
from diffot_lightning.replication.image_folders import Domains, plain, read_domains
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder, one_of, require
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.images import Schedule, train
from diffot_lightning.replication.protocols.machine import Machine
from diffot_lightning.replication.protocols.recipes import METHODS, PAPER_SEEDS

#: Where each benchmark lies in the data folder, and the stand-in that the cpu profile uses.
FOLDERS = {"office-home": "OfficeHomeDataset_10072016", "visda": "visda2017"}
#: Known data sets by their domains and number of classes, whatever their folder is called.
_KNOWN = {
    (("art", "clipart", "product", "real_world"), 65): "office-home",
    (("train", "validation"), 12): "visda",
    (("amazon", "dslr", "webcam"), 31): "office31",
}
_TITLES = {
    "office-home": "Office-Home",
    "visda": "VisDA",
    "office31": "Office-31",
    "simulated": "simulated features",
}
_VISDA_DOMAINS = ("train", "validation")


def run(
    benchmark: str,
    profile: str = "quick",
    *,
    data: str | Path = "",
    dataset: str | Path = "",
    backbone: str = "",
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    seed: int = 0,
    seeds: int = 0,
    steps: int = 0,
    settings: Mapping[str, Any] | None = None,
    pretrained: bool = True,
    crop: int = 224,
    depth: int = 50,
    test_view: str = "ten-crops",
    devices: int = 1,
    workers: int = 0,
    precision: str = "",
    record: bool = False,
) -> pd.DataFrame:
    """Run a benchmark. The parameters are the notebooks'; empty ones follow the profile."""
    dataset = dataset or by_profile(profile, quick="", cpu=OFFICE_31, paper=FOLDERS[benchmark])
    backbone = backbone or by_profile(profile, quick="frozen", cpu="frozen", paper="fine-tuned")
    frozen = one_of("backbone", backbone, ("frozen", "fine-tuned")) == "frozen"
    domains, paths = _read(benchmark, data_folder(data), dataset)
    of_images = any(path.suffix != ".npz" for path in paths)
    if not frozen and not of_images:
        raise ValueError(
            f"Fine-tuning needs a folder of images, but `dataset` is {str(dataset)!r}. Name a "
            "folder, or set backbone to 'frozen'."
        )
    pairs = task_names(list(domains.inputs))
    if tuple(domains.inputs) in (_VISDA_DOMAINS, ("source", "target")):
        pairs = dict([next(iter(pairs.items()))])  # These names give the direction.
    idle = ["exact-control"] if benchmark == "visda" else ["exact-control", "one-stage-control"]
    offered = [name for name in METHODS if name not in idle]
    jobs = results.grid(
        seed=range(seed, seed + (seeds or (1 if profile == "quick" else PAPER_SEEDS))),
        task=chosen("task", tasks, pairs),
        method=chosen("method", methods, offered),
    )
    known = _KNOWN.get((tuple(sorted(domains.inputs)), len(domains.classes)))
    name = known or (plain(paths[0].stem) if paths else "simulated")

    # VisDA's six rows a class would make a stand-in with more classes slow; keep its batch size.
    classes = len(domains.classes)
    usual = {"batch_size": max(72 // classes, 2) * classes} if benchmark == "visda" else {}
    schedule = Schedule(
        benchmark,
        frozen,
        steps or by_profile(profile, quick=50, cpu=500, paper=0),
        pretrained,
        crop,
        Machine.of(profile, devices, precision, 0 if frozen else workers),
        ({} if name == benchmark else usual) | dict(settings or {}),
        depth,
        test_view,
    )
    stored = asdict(schedule)
    if frozen:  # Frozen features are always those of ResNet-50, at the centre.
        del stored["depth"], stored["test_view"]
    if frozen and of_images:
        weights = "resnet50.tv_in1k" if pretrained else "resnet50, random weights"
        network = partial(networks.resnet, 50, pretrained)
        domains = frozen_features(domains, network, weights, crop, workers)

    def measure(task: str, method: str, seed: int) -> Any:
        # Figure 5 compares these two methods. One task and one seed are enough to draw it.
        drawn = benchmark == "visda" and method in ("m-pot", "diffusion")
        embed = drawn and seed == 0 and task == list(pairs)[-min(2, len(pairs))]
        return schedule.machine.launch(train, domains, pairs[task], schedule, method, seed, embed)

    runs = results.run_study(
        study(benchmark, name, backbone, depth),
        measure,
        jobs,
        settings=stored,
        data=paths,
        record=record,
    )
    role = "" if name == benchmark else f", a stand-in for {_TITLES[benchmark]}"
    runs.attrs["data"] = f"{_TITLES.get(name, name)}{role}"
    return runs


def study(benchmark: str, dataset: str, backbone: str, depth: int = 50) -> str:
    """The name under which a benchmark's recipe on a data set is recorded."""
    return f"{plain(benchmark)}/{dataset}-{backbone}" + f"-resnet{depth}" * (depth != 50)


def task_names(domains: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Every ordered pair, by initials as in ``"A-C"``, or by whole names if initials clash."""
    short = {name: name[0].upper() for name in domains}
    if len(set(short.values())) < len(domains):
        short = {name: name for name in domains}
    return {f"{short[one]}-{short[other]}": (one, other) for one, other in permutations(domains, 2)}


def _read(benchmark: str, folder: Path, dataset: str | Path) -> tuple[Domains, list[Path]]:
    if not dataset:
        return simulated_features(), []
    path = folder / Path(dataset).expanduser()
    if path.suffix == ".npz":
        contents = (
            "a file of features (or set `dataset` to a folder of images, such as Office-31's, "
            "and they will be computed)"
        )
        return read_features(require(path, contents)), [path]
    require(path, "the images, as <domain>/<class>/<image>,")
    root = unpacked(path) if path.suffix == ".zip" else path
    # VisDA's folder may also hold its test split, which the paper does not use.
    is_visda = benchmark == "visda" and all((root / name).is_dir() for name in _VISDA_DOMAINS)
    return read_domains(root, _VISDA_DOMAINS if is_visda else ()), [path]
