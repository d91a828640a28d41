"""Every private name of torch that the package relies on. ``tests/test_torch.py`` tries each."""

import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
#: The attribute in which a DataLoader keeps its persistent workers.
LOADER_WORKERS = "_iterator"


def in_reentrant_checkpoint() -> bool:
    """Whether this runs in an autograd Function's forward, where tensors have no history."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_checkpoint() -> bool:
    """Whether activation checkpointing will run this code again during the backward pass."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return in_reentrant_checkpoint() or (hooks is not None and "checkpoint" in hooks[0].__module__)


def version(tensor: torch.Tensor) -> int:
    """A counter that rises whenever ``tensor`` is changed in place."""
    return tensor._version


def onednn_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """``x @ y.T`` for float32 matrices on the CPU, by oneDNN where this build of torch has it."""
    product = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return x @ y.T if product is None else product(x, y, None, "none", [], "")
