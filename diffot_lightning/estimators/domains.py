"""Which rows are sources and which are the target, as skada, pyRiemann and MOABB each say it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import column_or_1d

from diffot_lightning._labels import missing
from diffot_lightning.estimators.inputs import check_labels, check_length, from_torch

#: The id of a target that was given apart from the sources. skada's targets are negative too.
TARGET = -1


@dataclass(frozen=True)
class Labelled:
    """Some samples with their labels and their positive weights."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.X[rows], self.y[rows], self.weights[rows])

    def weighted(self, factors: np.ndarray | float) -> Self:
        """With the weights multiplied, and without the rows that then have none."""
        weights = self.weights * factors
        scaled = type(self)(self.X, self.y, weights)
        return scaled if weights.all() else scaled[weights > 0]

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """The rows of all ``parts``."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.X, part.y, part.weights) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True)
class Target:
    """All of a target's samples, and those among them whose labels the user vouches for."""

    X: np.ndarray
    known: Labelled | None = None


def read_labels(y: Any, count: int, *, outputs: bool = False) -> np.ndarray:
    """``y`` as an array, whatever its unlabelled rows hold. With ``outputs`` it may be 2-D."""
    # In a list, one piece of text on a target row would turn every label into text.
    y = np.array(from_torch(y), object) if isinstance(y, list) else y
    labels = check_length(y, "y", count)
    if outputs and labels.ndim == 2:
        return labels
    return column_or_1d(labels, warn=True)


def known_rows(X: np.ndarray, y: np.ndarray, weights: np.ndarray, mask: Any) -> Labelled | None:
    """The rows of a target that have a label: any but None, NaN and ``mask``."""
    rows: Any = ~missing(y).reshape(len(y), -1).any(1)
    if mask is not None:
        rows[rows] = [label != mask and label != str(mask) for label in y[rows].tolist()]
    if not rows.any():
        return None
    return Labelled(X[rows], check_labels(y[rows], "y", int(rows.sum())), weights[rows])


def read_domains(sample_domain: Any, count: int, name: str = "sample_domain") -> np.ndarray:
    """One whole number or one name for each of ``count`` samples."""
    if sample_domain is None:
        return np.ones(count, np.int64)
    domains = check_length(sample_domain, name, count)
    if domains.ndim != 1 or missing(domains).any():
        raise ValueError(f"{name} must hold one id for each sample, with none missing.")
    domains = np.array(domains.tolist()) if domains.dtype == object else domains
    if domains.dtype.kind in "UST":
        return domains.astype(str)
    if domains.dtype.kind not in "iuf" or (domains % 1 != 0).any():
        raise ValueError(
            f"{name} holds {domains.dtype} values such as {domains[0]}. Give each sample a name, "
            "or a whole number: positive for a source, negative for the target."
        )
    return domains.astype(np.int64)


def on_target(domains: np.ndarray, target_domain: Any) -> np.ndarray:
    """Mark the rows of the domains that ``target_domain`` names, or else those of negative ids."""
    if target_domain is None:
        return domains < 0 if domains.dtype.kind == "i" else np.zeros(len(domains), bool)
    # pyRiemann's labels turn ids into text, so 3 and "3" are one domain.
    ids, codes = np.unique(domains, return_inverse=True)
    named = np.atleast_1d(target_domain).astype(str)
    if absent := sorted(set(named.tolist()) - set(ids.astype(str).tolist())):
        raise ValueError(
            f"target_domain names {absent}, but the samples' domains are {ids[:20].tolist()}. "
            "Pass the target's rows too, with their ids in sample_domain."
        )
    return np.isin(ids.astype(str), named)[codes]


def decode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Split pyRiemann's "domain/label" into labels and domains. None for any other ``y``."""
    if y.dtype.kind not in "UOT" or not all(isinstance(v, str) and "/" in v for v in y.flat):
        return None
    domains, _, labels = np.char.rpartition(np.array(y.tolist()), "/").T
    return labels, domains


def refuse_encoded(y: np.ndarray) -> None:
    """Raise if several prefixes share a label, as domains do and as plain classes need not."""
    if decoded := decode(y):
        labels, domains = decoded
        if len(np.unique(labels)) < len(np.unique(y)):
            raise ValueError(
                f"y holds labels such as {str(y[0])!r}, like pyRiemann's 'domain/label'. "
                f"Name the target, as in target_domain={str(domains[-1])!r}; or pass the plain "
                "labels, with the domains in sample_domain. If these are your classes, "
                "sample_domain=np.ones(len(y)) says that they all come from one source."
            )


def refuse_masked(y: np.ndarray, domains: np.ndarray, has_target: bool) -> None:
    """Raise if a source's labels are one placeholder throughout, as a target's are."""
    ids = np.unique(domains)
    for k in ids if len(ids) > 1 else ():
        own = y[domains == k]
        first = own.flat[0]
        if len(own) > 1 and (own == first).all():
            alone = not (y[domains != k] == first).any()
            if alone or (first in (-1, "-1") and not has_target):
                raise ValueError(
                    f"Every label of domain {k} is {first}, so it looks like a target, but "
                    "sample_domain makes it a source. Give its rows a negative id, or pass "
                    f"target_domain={k.item()!r}. If {first} is a real label, merge the domain "
                    "with another: a domain of one label cannot show how it is shifted."
                )
