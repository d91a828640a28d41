"""Working a step's wiring out, from the evidence of its first run and the user's hints."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import equal
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy
from diffot_lightning.training.replay import user_loss
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.probing import supervision
from diffot_lightning.training.replay.probing.choice import chosen
from diffot_lightning.training.replay.probing.evidence import Evidence
from diffot_lightning.training.replay.probing.lineage import Visit
from diffot_lightning.training.replay.probing.proof import LEAST_AGREEMENT, Trial
from diffot_lightning.training.replay.probing.supervision import Supervision
from diffot_lightning.training.replay.site import Site
from diffot_lightning.training.replay.taps import Tap
from diffot_lightning.training.replay.trace import pull
from diffot_lightning.training.replay.wiring import Wiring

#: How many more batches a loss by position is measured on.
_MORE_BATCHES = 4
#: How many source rows are read to tell one class a row from tags that seldom come together.
_TAGGED_ROWS = 256

#: Runs the step again, watching some layers, with some heads' outputs replaced by a value, on the
#: first loaded batch or on another.
Rerun = Callable[[list[Any], dict[nn.Module, Any], Any], Trial]


@dataclass(frozen=True)
class Discovery:
    """Finds the wiring in one run's evidence.

    Attributes
    ----------
    seen
        The evidence.
    rerun
        None if the step may not run twice.
    sample
        Given their rows and their number, more loaded batches from all over the source, or none.
    """

    seen: Evidence
    rerun: Rerun | None
    sample: Callable[[int, int], list[Any]]

    def find(self, trust_opaque: bool) -> tuple[Wiring, frozenset[Path], bool]:
        """The wiring, the loaded tensors that its labels came from, and whether that is proven.

        Labels of no known origin may have come through Python, or out of thin air as the diagonal
        of a contrastive loss does. Only changing the batch can tell.
        """
        seen = self.seen
        known = self._confirmed(self._usable(supervision.by_known_losses(seen)))
        explained = frozenset().union(*(use.origin.ends for use in known if use.traced))
        heads = [v for v in seen.heads(seen.lineage.origin(seen.total)) if v not in explained]
        uses = [*known, *self._usable(self._hand_written(heads))]
        uses = chosen(seen, [use for use in uses if use.traced] or (uses if trust_opaque else []))
        if not uses:
            site, labels = self._unsupervised()
            return Wiring((site,)), labels, True

        uses = [self._with_hints(self._as_classes(use)) for use in uses]
        self._refuse_language_model(uses[0])
        unlabelled = seen.hints.labels is False or _needs_labels_to_predict(seen, uses[0])
        sites, measured = tuple(use.site for use in uses), None
        if not all(use.plain for use in uses):
            sites, measured = self._measured(sites)
        wiring = Wiring(sites, measured, unlabelled)
        return wiring, frozenset().union(*(use.labels for use in uses)), uses[0].traced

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

    def _unsupervised(self) -> tuple[Site, frozenset[Path]]:
        """The site of a step with no labels to follow, and the labels that it has all the same."""
        seen, hints = self.seen, self.seen.hints
        total, rows = seen.lineage.origin(seen.total), batches.count_rows(seen.batch)
        if hints.features is not None:
            return replace(self._at_features(None, total, rows), field=hints.field), frozenset()
        self._refuse_language_model(None)
        heads = seen.heads(total)
        if hints.head is not None:
            heads = [seen.named_output(hints.head, "head", total)[0]]
        labels = seen.labels_among(seen.scored, heads[0].given) if heads else frozenset()
        wanted = hints.labels is False or (hints.field is None and (labels or hints.head))
        if not (heads and wanted) or labels & heads[0].given.paths:
            raise RuntimeError(
                "DiffusionOT could not tell which layer predicts the labels: the loss pulls no "
                "layer's output towards any tensor of the batch. If you passed labels=, check it. "
                "For an autoencoder, self-supervision, detection or generation, name the layer to "
                "align with features=."
            )
        if hints.labels is not False:
            head = path_of(seen.lineage.root, heads[0].module)
            warnings.warn(
                f"The loss does not compare the output of {head!r} with labels in a way that "
                "DiffusionOT knows, so it aligns that layer's input with no label term. Pass "
                "labels=False to say that this is right.",
                stacklevel=2,
            )
        site = Site(replace(seen.output(heads[0], None, rows), member=None))
        if seen.has_positions(site.features):
            site = seen.padded(site, site.features)
        return site, labels

    def _confirmed(self, uses: list[Supervision]) -> list[Supervision]:
        """The uses of torch's losses, less those whose rows reach the loss in another way."""
        doubtful = [use.site for use in uses if use.site.sampler or use.site.selects]
        if not doubtful or self.rerun is None:
            return uses
        trial, found = self._at_neutral(doubtful), []
        for use in uses:
            site: Site | None = use.site
            if use.site.sampler is not None:
                site = trial.by_position(use.site)
            elif use.site.selects and not trial.compare(use.site)[0] > LEAST_AGREEMENT:
                site = None
            found += [replace(use, site=site)] if site else []
        return found

    def _hand_written(self, heads: list[Visit]) -> list[Supervision]:
        """The guesses that the gradient of the step's loss bears out, the best for each head."""
        hints, guesses = self.seen.hints, list(supervision.guesses(self.seen, heads))
        if not guesses:
            return []
        trial = self._at_neutral([guess.site for guess in guesses])
        vouched = hints.head is not None and hints.task is not None
        passed: dict[Any, list[tuple[Any, Supervision]]] = {}
        for guess in guesses:
            site = guess.site if guess.site.sampler is None else trial.by_position(guess.site)
            if site is None:
                continue
            agreement, strength = trial.compare(site)
            stands = site.sampler is not None or agreement > LEAST_AGREEMENT
            if vouched or (stands and self._rests_at_labels(site)):
                # Of guesses that agree as well, the first stands.
                merit = not site.from_gradient, round(agreement, 3), guess.traced
                passed.setdefault(site.head, []).append(
                    (merit, replace(guess, site=site, strength=strength))
                )
        return [max(found, key=lambda pair: pair[0])[1] for found in passed.values()]

    def _at_neutral(self, sites: Sequence[Site], loaded: Any = None) -> Trial:
        """A run whose heads say nothing, on the first batch or on another."""
        if self.rerun is None:
            return Trial(self.seen.lineage, self.seen.batch, self.seen.total)
        heads = {site.head.layer: 0.0 for site in sites if site.head is not None}
        trial = self.rerun([item for site in sites for item in site.watched], heads, loaded)
        return replace(trial, maskable=len(self.seen.scored) > 1)

    def _measured(self, sites: tuple[Site, ...]) -> tuple[tuple[Site, ...], float]:
        """The sites with any masks, and the scale of a loss whose arguments do not give it."""
        trial = self._at_neutral(sites)
        sites = tuple(replace(site, masks=trial.masks_rows(site)) for site in sites)
        # A Dice loss hardly pulls on a batch with no foreground, as the first one may be.
        dense = sites[0].sampler is not None and len(sites) == 1 and self.rerun is not None
        others = self.sample(batches.count_rows(self.seen.loaded), _MORE_BATCHES) if dense else []
        trials = chain([trial], (self._at_neutral(sites, loaded) for loaded in others))
        scale = max(sum(trial.compare(site)[1] for site in sites) for trial in trials)
        # Some losses have no gradient where the head says nothing.
        real = Trial(self.seen.lineage, self.seen.batch, self.seen.total)
        return sites, scale or sum(real.compare(site)[1] for site in sites)

    def _rests_at_labels(self, site: Site) -> bool:
        """For a regression, whether the head's output is the prediction itself, and not its log."""
        seen, head = self.seen, site.head
        classifies = isinstance(site.task, CrossEntropy | BinaryCrossEntropy)
        if classifies or self.rerun is None or head is None or head.number:
            return True
        output = head.whole(seen.lineage)
        run = seen.lineage, seen.batch, seen.total
        labels = site.label_map(*run) if site.sampler else site.read(*run, seed=0).labels
        if labels is None or labels.numel() != output.numel():
            return True
        labels = labels.movedim(-1, head.width_axis) if site.sampler else labels
        pulls = []
        for value in (labels.reshape(output.shape).nan_to_num(), 0.0):
            trial = self.rerun([head.layer], {head.layer: value}, None)
            pulls.append(pull(trial.total, 1, head.whole(trial.trace)).nan_to_num(0).norm())
        at_labels, at_zero = pulls
        return bool(at_labels <= LEAST_AGREEMENT * at_zero)

    def _one_class_always(self, labels: frozenset[Path]) -> bool:
        """Whether loaded labels that spell classes out do so in a larger sample too."""
        loaded = [p for p in labels if getattr(batches.at(self.seen.loaded, p), "ndim", 0) == 2]
        wide = [path for path in loaded if batches.at(self.seen.loaded, path).shape[1] > 1]
        values = (
            batches.at(b, p) for b in (self.sample(_TAGGED_ROWS, 1) if wide else []) for p in wide
        )
        return all(user_loss.one_class_a_row(v) for v in values if isinstance(v, Tensor))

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
        task = CrossEntropy() if self._one_class_always(use.labels) else BinaryCrossEntropy()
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


def _needs_labels_to_predict(seen: Evidence, use: Supervision) -> bool:
    """Whether labels enter after the features, as a margin does. The target has no such logits."""
    site = use.site
    if isinstance(site.predictions, Tap):
        origin = seen.origin_of(site.predictions)
    else:
        origin, given = use.origin, site.read(seen.lineage, seen.batch, None, 0).predictions
        if site.head is not None and equal(given, seen.read(site.head)):
            return False  # they only chose rows, and chose all
    return bool(use.labels & origin.paths - seen.origin_of(site.features).paths)
