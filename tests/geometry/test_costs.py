from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logsumexp

from diffot_lightning.geometry import DiffusionCost, EuclideanCost, diffusion_cost
from diffot_lightning.replication.protocols.textbook import dense_diffusion
from tests.reads import as_on_a_device


def problem(n=40, m=30, width=5, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    ys = np.minimum(rng.geometric(0.5, n), classes)  # classes of very different sizes
    return rng.normal(size=(n, width)) + ys[:, None], ys, rng.normal(size=(m, width)) + 2


def dense(xs, ys, xt, **settings):
    source, cross, target = dense_diffusion(xs, ys, xt, steps=2000, **settings)
    return -np.log(source @ cross @ target)


@given(
    n=st.integers(6, 90),
    m=st.integers(6, 40),
    seed=st.integers(0, 1000),
    labelled=st.booleans(),
    within=st.sampled_from(["sqeuclidean", "cosine"]),
    across=st.sampled_from(["sqeuclidean", "cosine"]),
    stochastic=st.sampled_from(["doubly", "row"]),
    neighbors=st.integers(1, 5),
    eps=st.tuples(*[st.floats(0.1, 3)] * 3),
)
def test_equals_the_dense_reading_of_the_paper(n, m, seed, labelled, **settings):
    xs, ys, xt = problem(n, m, seed=seed)
    ys = ys if labelled else None
    expected = dense(xs, ys, xt, **settings)
    np.testing.assert_allclose(diffusion_cost(xs, ys, xt, **settings), expected, atol=1e-8)


@pytest.mark.parametrize("stochastic", ["doubly", "row"])
def test_a_labelled_target_walks_within_its_classes(stochastic):
    xs, ys, xt = problem()
    settings = {"yt": np.arange(30) % 4, "stochastic": stochastic}
    expected = dense(xs, ys, xt, **settings)
    np.testing.assert_allclose(diffusion_cost(xs, ys, xt, **settings), expected, atol=1e-8)


@pytest.mark.parametrize("cross", [1, 0.001])
def test_the_symmetric_cross_kernel(cross):
    xs, _, xt = problem()
    logits = -cdist(xs, xt, "sqeuclidean") / np.median(cdist(xs, xt, "sqeuclidean")) / cross
    expected = -(log_softmax(logits, axis=0) + log_softmax(logits, axis=1)) / 2
    cost = DiffusionCost((1, cross, 1), neighbors=0, symmetric=True)
    np.testing.assert_allclose(cost(torch.tensor(xs), None, torch.tensor(xt)), expected, atol=1e-8)


def test_medians_are_exact_at_a_thousand_rows():
    xs, ys, xt = problem(1000, 1000)
    source, cross, target = dense_diffusion(xs, ys, xt, stochastic="row")
    cost = diffusion_cost(xs, ys, xt, stochastic="row")
    np.testing.assert_allclose(cost, -np.log(source @ cross @ target), atol=1e-9)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("cross", [0.01, 0.001])
def test_float32_is_right_where_the_probabilities_underflow(cross, labelled):
    xs, ys, xt = problem()
    ys = ys if labelled else None
    source, _, target = dense_diffusion(xs, ys, xt, eps=(0.01, 1, 0.01), steps=2000)
    distances = cdist(xs, xt, "sqeuclidean")
    log_q = log_softmax(-distances / np.median(distances) / cross, axis=1)
    with np.errstate(divide="ignore"):
        half = logsumexp(np.log(source)[:, :, None] + log_q, axis=1)
        expected = -logsumexp(half[:, :, None] + np.log(target), axis=1)

    cost = diffusion_cost(np.float32(xs), ys, np.float32(xt), eps=(0.01, cross, 0.01))
    assert cost.dtype == np.float32
    assert expected.max() > 110  # past the smallest float32
    np.testing.assert_allclose(cost, expected, rtol=1e-4, atol=2e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1e-25, 0), (1e25, 0), (1, 1000), (1e-6, 1e-3)])
def test_units_and_offset_do_not_matter(unit, offset):
    xs, ys, xt = problem()
    moved = diffusion_cost(np.float32(xs * unit + offset), ys, np.float32(xt * unit + offset))
    np.testing.assert_allclose(moved, dense(xs, ys, xt), atol=1e-3)


def test_sampled_medians_do_not_depend_on_the_order_of_the_rows():
    xs, ys, xt = map(torch.as_tensor, problem(80, 80))
    cost, order = DiffusionCost(median_rows=16), torch.arange(80).flip(0)
    shuffled = cost(xs[order], ys[order], xt[order])
    torch.testing.assert_close(shuffled, cost(xs, ys, xt)[order][:, order])


@pytest.mark.parametrize("within", ["sqeuclidean", "cosine"])
@pytest.mark.parametrize(("n", "m", "value"), [(6, 5, 0.1), (6, 5, 0.0), (1, 1, 3.0), (1, 4, 1.0)])
def test_identical_rows_give_a_uniform_walk(n, m, value, within):
    cost = diffusion_cost(np.full((n, 3), value), [7] * n, np.full((m, 3), value), within=within)
    np.testing.assert_allclose(cost, np.full((n, m), np.log(m)), atol=1e-8)


def test_mostly_identical_rows_keep_the_cost_moderate():
    xs, ys, xt = problem()
    xs[3:], xt[3:] = xs[3], xs[3]
    cost = diffusion_cost(np.float32(xs), ys, np.float32(xt))
    np.testing.assert_allclose(np.exp(-cost).sum(1), 1, atol=1e-3)
    assert cost.max() < 100


def test_takes_what_users_have_and_returns_the_same_kind():
    xs, ys, xt = problem()
    expected, before = dense(xs, ys, xt), xs.copy()
    names = [f"class {y}" for y in ys]
    np.testing.assert_allclose(diffusion_cost(xs.tolist(), names, xt, eps=1), expected, atol=1e-8)
    with torch.autocast("cpu", torch.bfloat16):
        cost = diffusion_cost(torch.tensor(xs).float(), torch.tensor(ys), torch.tensor(xt).float())
    torch.testing.assert_close(cost, torch.tensor(expected).float(), atol=1e-3, rtol=0)
    diffusion_cost(xs, ys, xt)
    np.testing.assert_array_equal(xs, before)


@given(
    n=st.integers(6, 90),
    m=st.integers(6, 40),
    seed=st.integers(0, 1000),
    labelled=st.booleans(),
    stochastic=st.sampled_from(["doubly", "row"]),
)
def test_on_a_device_it_waits_once_for_the_same_cost(n, m, seed, labelled, stochastic):
    xs, ys, xt = problem(n, m, seed=seed)
    ys = ys if labelled else None
    tensors = (
        torch.tensor(xs).float(),
        None if ys is None else torch.tensor(ys),
        torch.tensor(xt).float(),
    )
    with as_on_a_device() as waits:
        cost = DiffusionCost(stochastic=stochastic)(*tensors)
    assert waits == ["tolist"]
    np.testing.assert_allclose(cost, dense(xs, ys, xt, stochastic=stochastic), atol=3e-3)


def test_a_graph_that_is_slow_to_scale_is_given_more_time_on_a_device():
    """Every row's one neighbour is the hub, and the kernel is nearly bipartite."""
    xs, _, _ = problem(width=1000)
    xt = np.vstack([np.zeros(1000), np.eye(1000)])
    with as_on_a_device() as waits:
        cost = DiffusionCost(neighbors=1)(torch.tensor(xs).float(), None, torch.tensor(xt).float())
    assert len(waits) > 1
    np.testing.assert_allclose(cost.neg().exp().sum(1), 1, atol=2e-3)


def test_a_device_without_float64_takes_small_probabilities_in_logs():
    xs, ys, xt = problem()
    apple = patch.multiple(torch.Tensor, is_mps=property(lambda _: True), double=None)
    with apple, as_on_a_device():
        cost = diffusion_cost(np.float32(xs), ys, np.float32(xt), eps=(1, 0.02, 1))
    np.testing.assert_allclose(cost, dense(xs, ys, xt, eps=(1, 0.02, 1)), atol=5e-3)


def test_the_euclidean_cost_survives_an_offset():
    xs, _, xt = problem()
    cost = EuclideanCost()(torch.tensor(xs + 1000).float(), None, torch.tensor(xt + 1000).float())
    np.testing.assert_allclose(cost, cdist(xs, xt, "sqeuclidean"), atol=5e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Xs": np.full((40, 5), np.nan)}, "Xs has NaN"),
        ({"Xt": np.zeros((0, 5))}, "Xt is empty"),
        ({"Xt": np.zeros((3, 4))}, "5 features and Xt has 4"),
        ({"Xt": np.zeros(5)}, "Reshape"),
        ({"ys": [0, 1]}, "one class per row"),
        ({"ys": np.linspace(0, 1, 40)}, "continuous"),
        ({"eps": (1, 0, 1)}, "cross scale"),
        ({"eps": (1, 1)}, "source, cross, target"),
        ({"within": "manhattan"}, "'sqeuclidean', 'cosine'"),
        ({"neighbors": -1}, "neighbors"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = dict(zip(("Xs", "ys", "Xt"), problem(), strict=True)) | change
    with pytest.raises(ValueError, match=message):
        diffusion_cost(**arguments)
