"""The Office-31 chapter: Office-Home's recipe and presets, fine-tuned end to end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.parameters import PROFILES, data_folder, one_of
from diffot_lightning.replication.protocols import image_study

#: The images in the data folder: unpacked, or else as an archive.
FOLDER, ARCHIVE = "office31", "office31_256px.zip"
_METHODS = ("source-only", "diffusion", "euclidean-control", "default")


class Scale(NamedTuple):
    """How much of the recipe a profile runs. Empty tasks mean all six."""

    depth: int
    crop: int
    test_view: str
    steps: int
    tasks: str
    seeds: int
    settings: Mapping[str, Any]


SCALES = {
    # Two images of each class are the fewest with which the source's walk can move at all.
    "cpu": Scale(18, 96, "centre", 240, "A-W", 1, {"batch_size": 2 * 31}),
    # At these batch sizes, 1,000 steps pass over the largest domain 11 to 33 times.
    "paper": Scale(50, 224, "ten-crops", 1000, "", 3, {}),
}


def run(
    profile: str = "quick",
    *,
    data: str | Path = "",
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    seeds: int = 0,
    steps: int = 0,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Run the chapter; ``options`` are those of :func:`image_study.run`.

    The quick profile runs nothing, since both the images and the weights would need a download.
    """
    if one_of("profile", profile, PROFILES) == "quick":
        return pd.DataFrame()
    scale, folder = SCALES[profile], data_folder(data)
    packed = (folder / ARCHIVE).exists() and not (folder / FOLDER).exists()
    return image_study.run(
        "office-home",
        profile,
        data=folder,
        dataset=ARCHIVE if packed else FOLDER,
        backbone="fine-tuned",
        tasks=tasks or scale.tasks,
        methods=methods or (_METHODS if profile == "cpu" else ""),
        seeds=seeds or scale.seeds,
        steps=steps or scale.steps,
        settings={**scale.settings, **(settings or {})},
        crop=scale.crop,
        depth=scale.depth,
        test_view=scale.test_view,
        **options,
    )


def study(profile: str) -> str:
    """The name under which a profile's runs are recorded."""
    return image_study.study("office-home", "office31", "fine-tuned", SCALES[profile].depth)


def recorded() -> dict[str, pd.DataFrame]:
    """The runs of each profile that has any, the larger first."""
    runs = {profile: results.recorded(study(profile)) for profile in reversed(SCALES)}
    return {profile: own for profile, own in runs.items() if not own.empty}
