"""Batch norm of some rows by the statistics of others, with the gradient through those.

Without that gradient, the target would move what the norm cancels for the source.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

_NAMES = tuple(inspect.signature(F.batch_norm).parameters)
_DEFAULTS = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}


def options_of(args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of ``F.batch_norm``, by name."""
    return _DEFAULTS | dict(zip(_NAMES, args, strict=False)) | kwargs


def normalised_by(basis: Tensor, call: dict[str, Any]) -> Tensor:
    """The call's input, normalised by the statistics of ``basis``."""
    values, weight, bias = call["input"], call["weight"], call["bias"]
    variance, mean = _moments(basis)
    scale = (variance + call["eps"]).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    shape = (-1, *[1] * (values.ndim - 2))
    return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)


def normalised_by_first(rows: int, call: dict[str, Any]) -> Tensor:
    """The call's input, normalised by its first ``rows``, which update the running statistics."""
    values, mean, variance = call["input"], call["running_mean"], call["running_var"]
    if torch.compiler.is_compiling() or not (values.is_cpu or values.is_cuda):
        with torch.no_grad():
            F.batch_norm(values[:rows], mean, variance, None, None, True, call["momentum"])
        return normalised_by(values[:rows], call)

    # The same, in a third of the launches: torch's own kernels, and a mended gradient.
    found = torch.batch_norm_update_stats(values.detach()[:rows], mean, variance, call["momentum"])
    mean, variance = (statistic.to(mean.dtype) for statistic in found)
    weight = torch.ones_like(mean) if call["weight"] is None else call["weight"]
    bias = torch.zeros_like(mean) if call["bias"] is None else call["bias"]
    linked: Any = _ThroughStatistics.apply(values, weight, bias, mean, variance, rows, call["eps"])
    values, weight, bias = linked
    return F.batch_norm(values, mean, variance, weight, bias, False, 0.0, call["eps"])


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    values = values.to(torch.promote_types(values.dtype, torch.float))
    return torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)


class _ThroughStatistics(torch.autograd.Function):
    """Passes a norm's input, weight and bias on, and adds what fixed statistics leave out.

    That is the gradient through the mean and the variance. It is an affine map of the rows that
    gave them, whose two coefficients are the gradients of the weight and of the bias.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Any:
        mean, variance, ctx.rows, ctx.eps = rest
        ctx.save_for_backward(values, weight, mean, variance)
        return values, weight, bias

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_values: Tensor, by_weight: Tensor, by_bias: Tensor) -> Any:
        values, weight, mean, variance = ctx.saved_tensors
        if ctx.needs_input_grad[0]:
            basis = values[: ctx.rows]
            gain = (variance + ctx.eps).rsqrt_().mul_(weight)
            through = F.batch_norm(
                basis, mean, variance, gain * by_weight, gain * by_bias, False, 0.0, ctx.eps
            )
            by_values[: ctx.rows].sub_(through, alpha=len(mean) / basis.numel())
        return by_values, by_weight, by_bias, None, None, None, None
