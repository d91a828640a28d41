"""Working a step's wiring out, from the evidence of its first run and the user's hints."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy
from diffot_lightning.training.replay import supervision, user_loss
from diffot_lightning.training.replay.evidence import Evidence
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.supervision import Supervision
from diffot_lightning.training.replay.trace import Trace, pull
from diffot_lightning.training.replay.wiring import Site, Wiring

#: A guess at a hand-written loss stands if its gradient has at least this cosine with the true one.
#: Labels that have nothing to do with the loss give about 0, and the right ones about 1.
_LEAST_AGREEMENT = 0.5

#: Runs the step again, watching some layers, with some heads' outputs replaced by a value. It
#: returns the trace, the step's batch and the loss.
Rerun = Callable[[list[nn.Module], dict[nn.Module, Any]], tuple[Trace, Any, Tensor]]


@dataclass(frozen=True)
class Discovery:
    """Finds the wiring in one run's evidence.

    Attributes
    ----------
    seen
        The evidence.
    rerun
        None if the step may not run twice.
    one_class_always
        Whether a larger sample of the source bears out that some loaded labels are classes.
    """

    seen: Evidence
    rerun: Rerun | None
    one_class_always: Callable[[frozenset[Path]], bool]

    def find(self, trust_opaque: bool = True) -> tuple[Wiring, frozenset[Path]]:
        """The wiring, and the loaded tensors that its labels came from.

        Labels of no known origin may have come through Python, or out of thin air as the diagonal
        of a contrastive loss does. Only changing the batch can tell.
        """
        hints, known = self.seen.hints, supervision.by_known_losses(self.seen)
        traced = [use for use in known if use.labels or hints.field or _reads_batch(self.seen, use)]
        uses = self._usable(traced) or self._usable(self._hand_written())
        uses = _chosen(self.seen, uses or (self._usable(known) if trust_opaque else []))
        if not uses:
            return Wiring((self._unsupervised(),)), frozenset()

        uses = [self._with_hints(self._as_classes(use)) for use in uses]
        self._refuse_language_model(uses[0])
        wiring = Wiring(tuple(use.site for use in uses), unlabelled=hints.labels is False)
        if not all(use.plain for use in uses):
            run = self._at_neutral(wiring.sites)
            wiring = replace(wiring, measured=sum(_tested(s, *run)[1] for s in wiring.sites))
        return wiring, frozenset().union(*(use.labels for use in uses))

    def _usable(self, uses: list[Supervision]) -> list[Supervision]:
        """Those that the features can go with, which then take the place of the head's input."""
        seen, found = self.seen, []
        for use in uses:
            site = use.site
            # The target has no labels for a decoder to read.
            if site.sampler and site.head and use.labels & seen.origin_of(site.head).paths:
                continue
            if seen.hints.features is not None:
                rows = len(seen.read(site.features))
                site = self._at_features(site, use.origin, rows)
                if site.sampler is not None or len(seen.read(site.features)) != rows:
                    continue
            elif site.head is None and seen.has_positions(site.features):
                site = seen.padded(site, site.features)
            found.append(replace(use, site=site))
        return found

    def _at_features(self, site: Site | None, used_by: Any, rows: int) -> Site:
        seen = self.seen
        assert seen.hints.features is not None
        tap = seen.output(*seen.named_output(seen.hints.features, "features", used_by), rows)
        blank: dict[str, Any] = {"as_read_at": None, "padding": None, "padded_by": None}
        site = Site(tap) if site is None else replace(site, features=tap, flattened=False, **blank)
        if not seen.has_positions(tap):
            return site
        site = seen.padded(site, tap)
        sequence = tap.width_axis % tap.whole(seen.lineage).ndim != 1
        unmarked = sequence and site.padding is None and site.predictions is not None
        return replace(site, as_read_at=tap) if unmarked else site

    def _unsupervised(self) -> Site:
        """The site of a step with no labels to follow."""
        seen, hints = self.seen, self.seen.hints
        total, rows = seen.lineage.origin(seen.total), batches.count_rows(seen.batch)
        if hints.head is not None:
            head = seen.output(*seen.named_output(hints.head, "head", total), rows)
            if hints.features is None and hints.labels is False:
                site = Site(replace(head, member=None))
                return seen.padded(site, site.features) if seen.has_positions(head) else site
        if hints.features is None or (hints.head is not None and hints.labels is not False):
            self._refuse_language_model(None)
            raise RuntimeError(
                "DiffusionOT could not tell which layer predicts the labels: the loss pulls no "
                "layer's output towards any tensor of the batch. If the step converts its labels, "
                "pass labels= a function of the batch that does the same. For an autoencoder, "
                "self-supervision, detection or generation, name the layer to align with "
                "features=, and no head=."
            )
        return replace(self._at_features(None, total, rows), field=hints.field)

    def _hand_written(self) -> list[Supervision]:
        """The guesses that the gradient of the step's loss bears out, the best for each head."""
        hints, guesses = self.seen.hints, list(supervision.guesses(self.seen))
        if not guesses:
            return []
        run, best = self._at_neutral(tuple(guess.site for guess in guesses)), {}  # type: ignore[var-annotated]
        for guess in guesses:
            agreement, strength = _tested(guess.site, *run)
            # Upsampling blurs a gradient, and what the user has named needs no proof.
            vouched = hints.head is not None and hints.task is not None
            least = 0 if vouched or guess.site.sampler is not None else _LEAST_AGREEMENT
            if agreement > best.get(guess.site.head, (least,))[0] and (
                vouched or self._rests_at_labels(guess.site)
            ):
                best[guess.site.head] = agreement, replace(guess, strength=strength)
        return [guess for _, guess in best.values()]

    def _at_neutral(self, sites: tuple[Site, ...]) -> tuple[Trace, Any, Tensor]:
        """A run whose heads say nothing, so that its gradient depends on the loss alone."""
        if self.rerun is None:
            return self.seen.lineage, self.seen.batch, self.seen.total
        heads = {site.head.layer: 0.0 for site in sites if site.head is not None}
        return self.rerun([tap.layer for site in sites for tap in site.taps], heads)

    def _rests_at_labels(self, site: Site) -> bool:
        """For a regression, whether the head's output is the prediction itself, and not its log."""
        classifies = isinstance(site.task, CrossEntropy | BinaryCrossEntropy)
        if classifies or self.rerun is None or site.head is None or site.field is None:
            return True
        labels, output = site.field(self.seen.batch), site.head.whole(self.seen.lineage)
        if labels.numel() != output.numel() or site.head.number:
            return True
        pulls = []
        for value in (labels.reshape(output.shape).nan_to_num(), 0.0):
            trace, _, total = self.rerun([site.head.layer], {site.head.layer: value})
            pulls.append(pull(total, torch.ones(()), site.head.whole(trace)).nan_to_num(0).norm())
        return bool(pulls[0] <= _LEAST_AGREEMENT * pulls[1])

    def _as_classes(self, use: Supervision) -> Supervision:
        """Read a binary cross-entropy on one-hot labels as a choice among classes."""
        site, seen = use.site, self.seen
        if seen.hints.task is not None or not isinstance(
            site.task, CrossEntropy | BinaryCrossEntropy
        ):
            return use
        labels = site.read(seen.lineage, seen.batch, seen.total, 0).labels
        if labels is None or not user_loss.one_class_a_row(labels):
            return use
        if isinstance(site.task, CrossEntropy) and site.loss is not None:
            return use
        task = CrossEntropy() if self.one_class_always(use.labels) else BinaryCrossEntropy()
        sampler = site.sampler and replace(site.sampler, task=task)
        plain = use.plain and task == site.task
        return replace(use, site=replace(site, task=task, sampler=sampler), plain=plain)

    def _with_hints(self, use: Supervision) -> Supervision:
        seen, field = self.seen, self.seen.hints.field
        named = seen.hints.task is not None and use.site.loss is not None
        if named and type(use.site.loss.calls(seen.lineage)[0].task) is not type(seen.hints.task):  # type: ignore[union-attr]
            use = replace(use, plain=False)
        if field is None:
            return use
        with seen.lineage:
            paths = seen.lineage.origin(field(seen.batch)).paths
        site = replace(use.site, field=field, field_first=True, selects=False)
        return replace(use, site=site, labels=use.labels | seen.labels_among(paths, use.origin))

    def _refuse_language_model(self, use: Supervision | None) -> None:
        """Raise if the labels by position are the network's own input tokens."""
        seen = self.seen
        total = seen.lineage.origin(seen.total)
        main = seen.main_of(total)
        tokens = batches.at(seen.loaded, main or ())
        if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.ndim != 2:
            return
        if use is None:
            own = main in seen.scored and any(
                c.operands[1].numel() > len(tokens) for c in seen.lineage.losses
            )
        else:
            own = use.site.sampler is not None and any(
                _copies(batches.at(seen.loaded, path), tokens) for path in use.labels
            )
        if own:
            raise RuntimeError(
                "This module predicts its own input tokens, as a language model does, so it needs "
                "no labels and no adaptation loss. Train it on the target's text instead."
            )


def _copies(labels: Tensor, tokens: Tensor) -> bool:
    """Whether the labels are the tokens, in place or one ahead, wherever they are not ignored."""
    if labels.shape != tokens.shape:
        return False
    pairs = (labels, tokens), (labels[:, :-1], tokens[:, 1:])
    return any((y >= 0).any() and ((y == x) | (y < 0)).all() for y, x in pairs)


def _reads_batch(seen: Evidence, use: Supervision) -> bool:
    """Whether the labels are a column of the main input."""
    assert use.site.loss is not None
    call = use.site.loss.calls(seen.lineage)[0]
    return bool(seen.lineage.origin(call.operands[1 - use.site.loss.predicted]).paths)


def _chosen(seen: Evidence, uses: list[Supervision]) -> list[Supervision]:
    """The main head on the first labels, and its like for each further batch of source rows."""
    if not uses:
        return []
    uses = sorted(uses, key=lambda use: use.origin.time) if uses[0].site.loss is None else uses
    # An auxiliary head counts for less, or else is the shallower.
    main = max(
        (use for use in uses if use.labels == uses[0].labels),
        key=lambda use: (float(f"{use.strength:.2g}"), use.origin.depth, -use.site.features.number),
    )
    chosen = [main]
    for use in uses:
        if all(_other_rows(seen, use, other) for other in chosen):
            chosen.append(use)
    layer = seen.hints.features
    if layer is not None and sum(v.module is layer for v in seen.lineage.visits) > len(chosen):
        warnings.warn(
            f"{path_of(seen.lineage.root, layer)!r} runs more than once in a step. DiffusionOT "
            "aligns the output that the predictions come from.",
            stacklevel=2,
        )
    return sorted(chosen, key=lambda use: use.origin.time)


def _other_rows(seen: Evidence, use: Supervision, other: Supervision) -> bool:
    """Whether two sites do the same job on different rows."""
    if use is other or use.site.task != other.site.task:
        return False
    shared = use.site.features.layer is other.site.features.layer
    if not shared and use.origin.paths & other.origin.paths:
        return False
    first, second = (u.site.read(seen.lineage, seen.batch, seen.total, 0) for u in (use, other))
    if any(
        a is not None and a.shape[1:] != b.shape[1:]
        for a, b in zip(vars(first).values(), vars(second).values(), strict=True)
    ):
        return False
    if use.origin.paths != other.origin.paths:
        return True
    return use.labels == other.labels and not torch.equal(first.labels, second.labels)  # type: ignore[arg-type]


def _tested(site: Site, trace: Trace, batch: Any, total: Tensor) -> tuple[float, float]:
    """How well the step's gradient agrees with that of the site's task, and its relative size."""
    if not site.complete(trace) or site.task is None:
        return 0.0, 0.0
    rows = site.read(trace, batch, total, 0)
    if rows.predictions is None or rows.labels is None:
        return 0.0, 0.0
    if site.head is not None:
        anchor = site.head.whole(trace)
    else:
        anchor = site.loss.calls(trace)[0].operands[site.loss.predicted]  # type: ignore[union-attr]
    plain = user_loss.plain_gradient(site.task, rows.labels, rows.predictions)
    gradients = pull(total, torch.ones(()), anchor), pull(rows.predictions, plain, anchor)
    laid_out = (site.head.read(trace, batch, g) if site.head else g for g in gradients)
    found, plain = (user_loss.comparable(gradient, site.task) for gradient in laid_out)
    return user_loss.agreement(found, plain, site.task), user_loss.ratio(found, plain)
