"""The methods of the deep chapters, each with the settings that it was published with."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from diffot_lightning import AlignmentLoss
from diffot_lightning.geometry import EuclideanCost
from diffot_lightning.replication.parameters import one_of
from diffot_lightning.training.loss.presets import PRESETS

#: How many runs each of the paper's deep figures is the mean of.
PAPER_SEEDS = 3
#: Every method, and its name in the tables.
METHODS = {
    "source-only": "Source only",
    "deepjdot": "DeepJDOT",
    "jumbot": "JUMBOT",
    "m-pot": "m-POT",
    "diffusion": "Diffusion",
    "euclidean-control": "Control: Euclidean cost",
    "label-control": "Control: label term alone",
    "one-stage-control": "Control: one stage",
    "exact-control": "Control: no approximations",
    "default": "Our default",
}
#: The exact control's tolerance: 500 times as tight as the presets', and within float32's reach.
_EXACT_TOL = 1e-5
#: The settings that a rerun may change, by the part that each belongs to.
SETTINGS = {
    "recipe": ("batch_size", "learning_rate", "stages"),
    "loss": ("feature_weight", "label_weight"),
    "cost": ("eps", "neighbors", "stochastic"),
    "solver": ("reg", "tau", "mass"),
}


@dataclass(frozen=True)
class Recipe:
    """How one method is trained on one benchmark.

    Attributes
    ----------
    loss : AlignmentLoss or None
        None for ``"source-only"``, and for ``"default"``, which takes no settings.
    batch_size : int
        m, over all devices.
    stages : int
        k: one plan spans k·m rows of each domain.
    """

    loss: AlignmentLoss | None
    batch_size: int
    learning_rate: float
    stages: int

    @property
    def options(self) -> dict[str, Any]:
        """The callback's arguments. The published recipes pass each domain forward by itself."""
        return {} if self.loss is None else {"loss": self.loss, "warmup": 0, "forward": "separate"}


def recipe(method: str, benchmark: str, settings: Mapping[str, Any]) -> Recipe:
    """The published recipe of a method, with any of ``settings`` that apply to it.

    Source only, the controls and our default all start from the diffusion preset, so each differs
    from it in one respect.
    """
    for name in settings:
        one_of("setting", name, [known for names in SETTINGS.values() for known in names])
    if one_of("method", method, METHODS) in ("deepjdot", "jumbot", "m-pot"):
        name = f"{method}/{benchmark}"
    else:
        name = f"diffusion-{'pot' if benchmark == 'visda' else 'uot'}/{benchmark}"

    def given(part: str) -> dict[str, Any]:
        return {key: settings[key] for key in SETTINGS[part] if key in settings}

    def changed(part: Any, values: Mapping[str, Any]) -> Any:
        return replace(part, **{f.name: values[f.name] for f in fields(part) if f.name in values})

    preset = PRESETS[name]
    base = Recipe(None, preset.batch_size, preset.learning_rate, preset.stages)
    base = changed(base, given("recipe"))
    if method in ("source-only", "default"):
        return replace(base, stages=1)

    published = AlignmentLoss.from_preset(name)
    parts = given("loss") | {
        "cost": changed(published.cost, given("cost")),
        "solver": changed(published.solver, given("solver")),
    }
    if method in ("euclidean-control", "label-control"):
        parts["cost"] = EuclideanCost()
    if method == "label-control":
        parts["feature_weight"] = 0.0
    if method == "exact-control":
        parts["cost"] = changed(parts["cost"], {"median_rows": base.batch_size * base.stages})
        parts["solver"] = changed(parts["solver"], {"tol": _EXACT_TOL})
    stages = 1 if method == "one-stage-control" else base.stages
    return replace(base, loss=AlignmentLoss.from_preset(name, **parts), stages=stages)
