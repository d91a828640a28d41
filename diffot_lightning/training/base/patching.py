"""Temporary changes to users' objects and to the random state, each undone on the way out."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from inspect import getattr_static
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

_ABSENT = object()


class Stop(BaseException):
    """Ends a replay early. It is no Exception, so that a user's ``except`` lets it through."""


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Hide an attribute of one object behind ``value``."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


@cache
def _own_forward(kind: Any) -> Any:
    return getattr_static(kind, "forward")  # a script module's fails if it is read from the class


@contextmanager
def around(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route a module's ``forward`` through ``wrapper(module, forward, args, kwargs)``.

    Unlike a hook, this also sees ``module.forward(x)`` called directly, and can skip the call.
    ``forward`` is the one found on entry, so wrappers nest in the order that they are entered.
    """
    kind: Any = type(module)
    forward = module.forward

    @wraps(_own_forward(kind))
    def routed(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self is not module:  # a deep copy made meanwhile must run its own weights, unwatched
            return type(self).forward(self, *args, **kwargs)
        return wrapper(module, forward, args, kwargs)

    with shadowed(module, "forward", MethodType(routed, module)):
        yield


class RandomState:
    """A snapshot of the generators of Python, NumPy, torch and one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.python = random.getstate()
        self.numpy = np.random.get_state()  # noqa: NPY002 (users' transforms draw from it)
        self.torch = torch.get_rng_state()
        if device.type != "cpu":
            self.accelerator = torch.get_device_module(device).get_rng_state(device)

    def host_has_drawn(self) -> bool:
        """Whether Python's or NumPy's generator has moved since."""
        now: Any = np.random.get_state()  # noqa: NPY002
        return self.python != random.getstate() or not all(map(np.array_equal, self.numpy, now))

    def restore(self) -> None:
        """Put the generators back as they were."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002
        torch.set_rng_state(self.torch)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.accelerator, self.device)


@contextmanager
def kept_randomness(device: torch.device) -> Iterator[None]:
    """Undo every random draw."""
    state = RandomState(device)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """Make the CPU's random draws a function of ``entropy``, and leave no trace of them."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    with kept_randomness(torch.device("cpu")):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        yield
