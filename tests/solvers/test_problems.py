import warnings

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from diffot_lightning.solvers import Exact, Partial, Sinkhorn, TransportWarning, Unbalanced

PUBLISHED = [(0.02, 1), (0.02, 0.5), (0.1, 1), (0.01, 0.5), (0.01, 0.3)]
SOLVERS = [Exact(), Sinkhorn(0.05), Unbalanced(0.02, 1), Partial(0.6), Partial(0.6, 0.05)]
problems = {"n": st.integers(1, 40), "m": st.integers(1, 40), "seed": st.integers(0, 1000)}


def problem(n=30, m=20, seed=0):
    rng = np.random.default_rng(seed)
    cost = ot.dist(rng.normal(size=(n, 3)), rng.normal(size=(m, 3)) + 0.5)
    return cost / cost.max(), rng.dirichlet(np.full(n, 5)), rng.dirichlet(np.full(m, 5))


def error(plan, expected):
    return np.abs(plan.matrix - expected).sum() / expected.sum()


def pot_unbalanced(a, b, cost, reg, tau):
    with warnings.catch_warnings(action="ignore"):
        return ot.sinkhorn_unbalanced(
            a, b, cost, reg, tau, reg_type="entropy", numItermax=20000, stopThr=1e-9
        )


@given(**problems, reg=st.sampled_from([0.005, 0.02, 0.1, 1]), offset=st.floats(-50, 50))
def test_sinkhorn_in_float32_matches_pot(n, m, seed, reg, offset):
    cost, a, b = problem(n, m, seed)
    plan = Sinkhorn(reg)(np.float32(cost + offset), a, b)
    assert plan.converged
    assert error(plan, ot.sinkhorn(a, b, cost, reg, numItermax=50000, stopThr=1e-8)) < 0.01


@given(**problems, setting=st.sampled_from(PUBLISHED), scale=st.floats(0.1, 4))
def test_unbalanced_in_float32_matches_pot(n, m, seed, setting, scale):
    cost, a, b = problem(n, m, seed)
    plan = Unbalanced(*setting)(np.float32(cost * scale), 2 * a, b)
    expected = pot_unbalanced(2 * a, b, cost * scale, *setting)
    assert plan.converged
    assert error(plan, expected) < 0.01
    assert plan.mass == pytest.approx(expected.sum(), rel=0.005)


@given(**problems, mass=st.floats(0.1, 0.95), reg=st.sampled_from([0.02, 0.1]))
def test_entropic_partial_in_float32_matches_pot(n, m, seed, mass, reg):
    cost, a, b = problem(n, m, seed)
    plan = Partial(mass, reg)(np.float32(cost + 30), a, b)
    expected = ot.partial.entropic_partial_wasserstein(
        a, b, cost, reg, m=mass, numItermax=20000, stopThr=1e-10
    )
    assert plan.converged
    assert error(plan, expected) < 0.01


@given(**problems, mass=st.sampled_from([0.3, 0.6, 1.0]))
def test_exact_solvers_reach_the_linear_programme(n, m, seed, mass):
    cost, a, b = problem(n, m, seed)
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    best = linprog(cost.ravel(), sums, np.r_[a, b], np.ones((1, n * m)), [mass]).fun
    plan = (Exact() if mass == 1 else Partial(mass))(cost - 100, a, b)
    assert (plan.matrix * cost).sum() == pytest.approx(best, abs=1e-7)
    assert plan.mass == pytest.approx(mass)
    assert (sums @ plan.matrix.ravel() <= np.r_[a, b] + 1e-9).all()


@pytest.mark.parametrize(("reg", "tau"), PUBLISHED)
@pytest.mark.parametrize("offset", [-20, 6.2, 35])
def test_an_offset_only_rescales_the_unbalanced_plan(reg, tau, offset):
    cost, a, b = problem()
    expected = pot_unbalanced(a, b, cost, reg, tau) * np.exp(-offset / (2 * tau + reg))
    assert error(Unbalanced(reg, tau)(np.float32(cost + offset), a, b), expected) < 0.01


def test_a_mass_past_float32_keeps_its_shape():
    cost, a, b = problem()
    with pytest.warns(TransportWarning, match="cannot hold"):
        plan = Unbalanced(0.1, 1)(np.float32(cost + 1000), a, b)
    expected = pot_unbalanced(a, b, cost, 0.1, 1)
    assert error(plan, expected * plan.mass / expected.sum()) < 0.01


@given(seed=st.integers(0, 1000), setting=st.sampled_from(PUBLISHED), scale=st.floats(10, 500))
def test_unbalanced_is_right_on_costs_too_wide_for_pot(seed, setting, scale):
    (reg, tau), (cost, a, b) = setting, problem(12, 9, seed)
    cost = (cost - cost.min()) * scale
    f, g = np.zeros(12), np.zeros(9)
    for _ in range(600):
        f = tau / (tau + reg) * (np.log(a) - np.logaddexp.reduce(g - cost / reg, axis=1))
        g = tau / (tau + reg) * (np.log(b) - np.logaddexp.reduce(f - cost.T / reg, axis=1))
    plan = Unbalanced(reg, tau)(np.float32(cost), a, b)
    assert plan.converged
    assert error(plan, np.exp(f[:, None] + g - cost / reg)) < 0.01


@pytest.mark.filterwarnings("ignore::diffot_lightning.solvers.TransportWarning")
@pytest.mark.parametrize("solver", [Sinkhorn(0.01), Partial(0.7, 0.01), Unbalanced(0.01, 1e6)])
@pytest.mark.parametrize("scale", [30, 1e3])
def test_a_small_regulariser_approaches_the_exact_plan(solver, scale):
    cost, a, b = problem()
    plan = solver(np.float32(cost * scale), a, b)
    if isinstance(solver, Unbalanced):
        a, b = plan.matrix.sum(1, dtype=float), plan.matrix.sum(0, dtype=float)
    best = ot.partial.partial_wasserstein2(a, b, cost, m=plan.mass * (1 - 1e-5))
    assert plan.residual < 0.01
    assert (plan.matrix * cost).sum() == pytest.approx(best, rel=0.01)


@pytest.mark.filterwarnings("ignore::diffot_lightning.solvers.TransportWarning")
@pytest.mark.parametrize("scale", [1e-20, 1e8, 1e25])
@pytest.mark.parametrize(
    "solver",
    [Sinkhorn(0.01, max_iter=200), Partial(0.7, 0.01, max_iter=200), Unbalanced(0.01, 0.5)],
    ids=repr,
)
def test_absurd_scales_still_give_a_plan(solver, scale):
    matrix = solver(np.float32(problem()[0] * scale)).matrix
    assert np.isfinite(matrix).all()
    assert matrix.sum() > 0


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_forbidden_pairs_and_weightless_rows_get_nothing(solver):
    cost, _, _ = problem(8, 6)
    forbidden = np.arange(8)[:, None] % 2 != np.arange(6) % 2
    a = np.r_[np.full(6, 1 / 6), 0, 0]
    plan = solver(np.where(forbidden, np.inf, cost), a)
    assert not plan.matrix[forbidden].any()
    assert not plan.matrix[6:].any()
    expected = solver(np.where(forbidden, 50, cost)[:6])
    np.testing.assert_allclose(plan.matrix[:6], expected.matrix, atol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_half_precision_tensors_are_solved_in_float32_and_left_alone(solver):
    cost = torch.tensor(problem()[0]).bfloat16()
    single = cost.float()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(solver(cost).matrix, solver(single).matrix)
    assert torch.equal(single, cost.float())


@pytest.mark.parametrize("solver", [Sinkhorn(1e-3, max_iter=3), Exact(max_iter=3)], ids=repr)
def test_running_out_of_iterations_is_said_once(solver):
    with pytest.warns(TransportWarning, match="residual") as caught:
        plans = [solver(problem(seed=seed)[0]) for seed in range(3)]
    assert len(caught) == 1
    assert all(not p.converged and p.residual > 0 and np.isfinite(p.matrix).all() for p in plans)


def test_the_residual_is_the_error_of_the_marginals():
    cost, a, b = problem()
    plan = Sinkhorn(0.02, tol=0.05)(cost, a, b)
    measured = np.abs(plan.matrix.sum(1) - a).sum() + np.abs(plan.matrix.sum(0) - b).sum()
    assert plan.residual == pytest.approx(measured)
    assert plan.matrix.sum() == pytest.approx(plan.mass)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sinkhorn(0), "reg must be"),
        (lambda: Unbalanced(0.1, -1), "tau must be"),
        (lambda: Partial(1.5)(np.eye(2)), "hold only 1"),
        (lambda: Sinkhorn(1)(np.array([[np.nan, 1], [1, 1]])), "NaN"),
        (lambda: Exact()(np.array([[np.nan, 1], [1, 1]])), "NaN"),
        (lambda: Exact()(np.eye(2), [1, 1]), "Normalise"),
        (lambda: Exact()(np.eye(2), [1]), r"needs \(2,\)"),
        (lambda: Exact()(np.array([[0, np.inf], [np.inf, 0]]), [0.9, 0.1]), "No plan avoids"),
        (lambda: Sinkhorn(1)(np.zeros((0, 3))), "non-empty"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
