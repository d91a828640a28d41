"""TransportClassifier with no settings against skada's adapters, on real pairs of domains."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from diffot_lightning.estimators import TransportClassifier
from diffot_lightning.estimators.domains import Labelled
from diffot_lightning.estimators.recipe import Standardising, default_classifier, looks_linear
from diffot_lightning.estimators.spd import Recentring
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets.estimator_pairs import (
    DESIGN,
    FRESH,
    NEW_SETS,
    READERS,
    Pair,
)
from diffot_lightning.replication.parameters import chosen, data_folder
from diffot_lightning.replication.protocols import peers

NONE, OURS = "no adaptation", "default"
HARM = 3  # points below no adaptation
_MOST_COMPONENTS = 100
_ENTROPIC = {"norm": "median", "tol": 1e-4, "max_iter": 100}

#: Each of skada's adapters, given the module and how many components a subspace may have.
PEERS: dict[str, Callable[[Any, int], Any]] = {
    "CORAL": lambda skada, most: skada.CORALAdapter(),
    # At its default of 1e-8 this one fails whenever there are fewer rows than features.
    "linear OT 0.01": lambda skada, most: skada.LinearOTMappingAdapter(0.01),
    "linear OT 1": lambda skada, most: skada.LinearOTMappingAdapter(1.0),
    "subspace": lambda skada, most: skada.SubspaceAlignmentAdapter(most, random_state=0),
    "entropic OT 0.02": lambda skada, most: skada.EntropicOTMappingAdapter(0.02, **_ENTROPIC),
    "entropic OT 0.1": lambda skada, most: skada.EntropicOTMappingAdapter(0.1, **_ENTROPIC),
}


def _ours(pair: Pair) -> list[dict[str, Any]]:
    model = TransportClassifier().fit(pair.Xs, pair.ys)
    before = model.score(pair.Xt, pair.yt)
    after = model.adapt(pair.Xt).score(pair.Xt, pair.yt)
    confidence = model.predict_proba(pair.Xt).max(1).mean()
    found = {NONE: before, OURS: after, "confidence": confidence}
    return [{"method": name, "accuracy": round(100 * value, 2)} for name, value in found.items()]


def _theirs(pair: Pair) -> list[dict[str, Any]]:
    """Each peer, with the default's classifier and features. Covariances come recentred."""
    Xs, ys, Xt, yt = pair
    linear = looks_linear(Labelled(Xs, ys, np.ones(len(ys))))
    if Xs.ndim == 3:
        Xs, Xt = (Recentring.fit(X)(X) for X in (Xs, Xt))
        Xs, Xt = (X / np.sqrt(Xs.std(0)) for X in (Xs, Xt))
    Xs, Xt = map(Standardising.fit(Xs, not linear, np.ones(len(Xs))), (Xs, Xt))
    components = min(_MOST_COMPONENTS, Xs.shape[1] // 2, len(Xs), len(Xt))
    rows = []
    for name, make in PEERS.items():
        source, target = peers.through(make(peers.skada(), components), Xs, Xt)
        if not np.isfinite(source).all():  # it broke down, and its user would keep the features
            source, target = Xs, Xt
        accuracy = default_classifier(linear).fit(source, ys).score(target, yt)
        rows.append({"method": name, "accuracy": round(100 * accuracy, 2)})
    return rows


def measure(pairs: dict[str, Pair], side: str, pair: str) -> list[dict[str, Any]]:
    """The accuracies of one side's methods on one pair."""
    return {"ours": _ours, "skada": _theirs}[side](pairs[pair])


def run(
    data: str | Path = "", sets: str = "", sides: str = "", record: bool = False
) -> pd.DataFrame:
    """The accuracy of each method on each pair of the named data sets."""
    runs = {}
    for name in chosen("data set", sets, READERS):
        pairs, files = READERS[name](data_folder(data))
        jobs = results.grid(side=chosen("side", sides, ("ours", "skada")), pair=pairs)
        runs[name] = results.run_study(
            study_name(name), partial(measure, pairs), jobs, data=files, record=record
        )
    return _by_pair(runs)


def study_name(name: str) -> str:
    """Where the runs of a data set are recorded."""
    return f"estimator_defaults/pairs/{name}"


def recorded() -> pd.DataFrame:
    """A row for each recorded pair, and a column for each method."""
    return _by_pair({name: results.recorded(study_name(name)) for name in READERS})


def _by_pair(runs: dict[str, pd.DataFrame]) -> pd.DataFrame:
    tables = {
        name: table.pivot_table("accuracy", "pair", "method", sort=False)
        for name, table in runs.items()
        if not table.empty
    }
    return pd.concat(tables, names=["data set"]) if tables else pd.DataFrame()


def summary(pairs: pd.DataFrame) -> pd.DataFrame:
    """The mean accuracy on each data set, and over the pairs of each half."""
    if pairs.empty:
        return pairs
    sets, rows = pairs.index.get_level_values("data set"), {}
    for half, names in {"fresh": FRESH, "design": DESIGN}.items():
        for title, members in {**{name: [name] for name in names}, f"all {half}": names}.items():
            if len(own := pairs[sets.isin(members)]):
                rows[f"{title} ({len(own)})"] = own.mean()
    return pd.DataFrame(rows).T


def harms(pairs: pd.DataFrame) -> pd.DataFrame:
    """The pairs on which the default is more than ``HARM`` points below no adaptation."""
    return pairs if pairs.empty else pairs.loc[pairs[OURS] < pairs[NONE] - HARM, [NONE, OURS]]


def findings(pairs: pd.DataFrame) -> str:
    """A Markdown list of the default's lead on each group of pairs, and how often it does harm."""
    groups = {
        "fresh pairs": FRESH,
        "fresh pairs from new data sets": NEW_SETS,
        "design pairs": DESIGN,
    }
    lines = []
    for title, names in groups.items():
        own = pairs[pairs.index.get_level_values("data set").isin(names)]
        if own.empty:
            continue
        means = own.mean()
        best = means[list(PEERS)].idxmax()
        harmed = own[[OURS, *PEERS]].lt(own[NONE] - HARM, axis=0).sum()
        lines.append(
            f"- On the {len(own)} {title} the default is {means[OURS] - means[best]:+.1f} points "
            f"from skada's best adapter there ({best}), and {means[OURS] - means[NONE]:+.1f} from "
            f"no adaptation. It loses more than {HARM} points on {harmed[OURS]} of them; the "
            f"adapters do on {harmed[list(PEERS)].min()} to {harmed[list(PEERS)].max()}."
        )
    return "\n".join(lines)
