"""Every private name of torch that the package relies on. ``tests/test_torch.py`` tries each."""

from typing import Any

import torch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
#: The attribute in which a DataLoader keeps its persistent workers.
LOADER_WORKERS = "_iterator"

#: The levels that torch.compile, checkpoint wrappers and FSDP add to a submodule's path.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

#: The attributes that every module has.
STOCK = frozenset(vars(torch.nn.Module()))


def registries(modules: list[torch.nn.Module], *, parameters: bool) -> list[dict[Any, Any]]:
    """Those of some modules' own dictionaries that a forward pass could have reason to change.

    Batch norms' buffers are left out. So, on request, are parameters, which FSDP swaps and frees.
    """
    names = ["_modules", "_forward_hooks", "_forward_pre_hooks", *["_parameters"] * parameters]
    held = [vars(module)[name] for module in modules for name in names]
    held += [module._buffers for module in modules if not isinstance(module, BatchNorm)]
    return [registry for registry in held if isinstance(registry, dict)]  # a script's are not


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a hook sees what goes into ``module`` or comes out of it."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP2 gathers this module's weights at each call."""
    return hasattr(type(module), "unshard")


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that ``tensor`` is a view of."""
    return tensor._base


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values of a sparse tensor, coalesced or not."""
    return tensor._values()


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy many tensors in one launch."""
    torch._foreach_copy_(targets, sources)


def multiply_each(targets: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply many tensors in place, in one launch."""
    torch._foreach_mul_(targets, factor)


def total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """``get_total_norm`` for tensors of one type and device, which need none of its sorting."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm([t.detach() for t in tensors])))


def in_reentrant_checkpoint() -> bool:
    """Whether this runs in an autograd Function's forward, where tensors have no history."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_checkpoint() -> bool:
    """Whether activation checkpointing will run this code again during the backward pass."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return in_reentrant_checkpoint() or (hooks is not None and "checkpoint" in hooks[0].__module__)


def onednn_product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """``x @ y.T`` for float32 matrices on the CPU, by oneDNN where this build of torch has it."""
    product = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    return x @ y.T if product is None else product(x, y, None, "none", [], "")
