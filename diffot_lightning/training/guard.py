"""Taking back what a non-finite target batch did, with no wait to learn whether there was one."""

import torch
from torch import Tensor, nn

from diffot_lightning import _torch
from diffot_lightning._tensors import known_true

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Guard:
    """Watches over the running statistics of one batch, and the gradients of one optimiser step."""

    def __init__(self) -> None:
        self._statistics: list[Tensor] = []
        self._before: Tensor | None = None
        self._finite: Tensor | None = None

    def begin_batch(self, norms: list[nn.Module]) -> None:
        """Note the statistics that this batch will update."""
        buffers = (buffer for norm in norms for buffer in (norm.running_mean, norm.running_var))
        self._statistics = [buffer.detach() for buffer in buffers]  # type: ignore[operator]
        self._before = torch.cat(self._statistics) if self._statistics else None

    def note(self, finite: Tensor) -> None:
        """Take in whether every rank's rows were finite."""
        self._finite = finite if self._finite is None else self._finite & finite

    def end_batch(self, finite: Tensor | None, stepped: bool) -> None:
        """Put the statistics back unless the batch was ``finite``."""
        if self._before is not None and finite is not None and not known_true(finite):
            kept = torch.cat(self._statistics).where(finite, self._before)
            _torch.copy_each(self._statistics, list(kept.split(list(map(len, self._statistics)))))
        self._before, self._finite = None, None if stepped else self._finite

    def protect_weights(self, module: nn.Module) -> None:
        """Zero the gradients if a non-finite row reached them, through batch norm or all-reduce."""
        if self._finite is None or known_true(self._finite):
            return
        gradients = (p.grad for p in module.parameters() if p.grad is not None)
        local = (g.to_local() if hasattr(g, "to_local") else g for g in gradients)
        values = [
            _torch.sparse_values(g) if g.is_sparse else g for g in local if not g.is_complex()
        ]
        keep = self._finite | (nn.utils.get_total_norm(values) < torch.inf)
        # As whole numbers, since 0 times NaN is NaN.
        for size in {value.element_size() for value in values}:
            bits = [value.view(_INTEGERS[size]) for value in values if value.element_size() == size]
            _torch.multiply_each(bits, keep.to(_INTEGERS[size]))
