"""The fast routes give what the plain ones do."""

from types import SimpleNamespace

import pytest
import torch

from diffot_lightning._kernels import inner_products


@pytest.mark.parametrize("onednn", [True, False])
def test_a_large_product_is_right_with_or_without_onednn(onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    x, y = torch.randn(2, 300, 64, generator=torch.Generator().manual_seed(0))
    exact = x.double() @ y.double().T
    torch.testing.assert_close(inner_products(x, y).double(), exact, atol=1e-4, rtol=0)
