"""Full precision, under each way of asking torch for less."""

import pytest
import torch

from diffot_lightning._tensors import full_precision

BACKENDS = torch.backends
MATMULS = (BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul)


@pytest.fixture(autouse=True)
def _default_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    for setting in (BACKENDS, *MATMULS):
        setting.fp32_precision = "none"


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("level", ["high", "medium"])
def test_the_older_interface_stays_readable(device, level):
    torch.set_float32_matmul_precision(level)
    before = [setting.fp32_precision for setting in MATMULS]
    with full_precision(torch.device(device)):
        assert not BACKENDS.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == level
    assert [setting.fp32_precision for setting in MATMULS] == before


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(("device", "matmul"), list(zip(["cuda", "cpu"], MATMULS, strict=True)))
def test_an_inherited_setting_is_not_left_pinned(device, matmul):
    BACKENDS.fp32_precision = "tf32"
    with full_precision(torch.device(device)):
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
    BACKENDS.fp32_precision = "ieee"
    assert matmul.fp32_precision == "ieee"
