"""Other libraries' losses, for comparison."""

from collections.abc import Callable
from functools import cache

import sklearn
from torch import Tensor


@cache
def skada_deepjdot() -> Callable[..., Tensor]:
    """skada's DeepJDOT loss. Importing skada turns metadata routing on, and this undoes that."""
    with sklearn.config_context():
        from skada.deep.losses import deepjdot_loss
    return deepjdot_loss
