import os
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# The suite runs one worker per core.
torch.set_num_threads(1)
threadpool_limits(1)


@pytest.fixture(scope="session")
def data_dir():
    """The read-only folder of real data."""
    if not os.environ.get("DIFFOT_DATA"):
        pytest.skip("needs real data: set DIFFOT_DATA to its folder")
    return Path(os.environ["DIFFOT_DATA"]).resolve()


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning leaves its seed and its ranks in the environment."""
    with patch.dict(os.environ):
        yield
