"""The diffusion operator as a process: the simulation of C.1, and the expansions of section 4.1."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import gaussian_kde

from diffot_lightning.geometry import diffusion_cost
from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Check

COMMAND = "papermill notebooks/theory.ipynb out.ipynb -p record True"
STATEMENTS = ("Lemma 1", "Lemma 2", "Proposition 1")
SCALES = (0.04, 0.02, 0.01, 0.005, 0.0025)
#: m2 / m0 for the kernel exp(−d² / ε) and the ordinary Laplacian.
MOMENT_RATIO = -1 / 4
FIGURE_EPS = 0.2

_NEAR, _FAR = 0.05, 0.15  # distances from the contour that count as on it, and as off it


def residuals(eps: float, ratio: float = MOMENT_RATIO, points: int = 1024) -> dict[str, float]:
    """The largest gap between each operator and its first-order expansion, on the unit circle.

    The integrals are sums over a uniform grid, which for smooth periodic functions are exact to
    rounding, so that no sampling noise hides the order.
    """
    angle = 2 * np.pi * np.arange(points) / points
    f = np.sin(2 * angle) + np.cos(angle) + 2
    mu, nu = 1 + 0.4 * np.cos(angle), 1 + 0.3 * np.sin(angle)
    kernel = np.exp(-(2 - 2 * np.cos(angle[:, None] - angle)) / eps)

    def diffuse(values: np.ndarray, density: np.ndarray, onto: np.ndarray) -> np.ndarray:
        return kernel @ (values * density / (kernel @ onto))

    def d(values: np.ndarray, order: int) -> np.ndarray:
        return np.fft.irfft((1j * np.arange(points // 2 + 1)) ** order * np.fft.rfft(values))

    rho, step = mu / nu, ratio * eps
    across = 2 * (f * d(rho, 2) / rho + 2 * d(f, 1) * d(np.log(rho), 1))
    within = f * (d(mu, 2) / mu + 2 * d(nu, 2) / nu)
    gaps = (
        diffuse(f, mu, mu) - (f - step * (d(f, 2) - f * d(mu, 2) / mu)),
        diffuse(f, mu, nu) - (f * rho - step * (d(f * rho, 2) - f * rho * d(nu, 2) / nu)),
        diffuse(diffuse(diffuse(f, mu, mu), mu, nu), nu, nu)
        - rho * (f - step * (3 * d(f, 2) + across - within)),
    )
    return {name: float(np.abs(gap).max()) for name, gap in zip(STATEMENTS, gaps, strict=True)}


def run_expansions(record: bool = False) -> pd.DataFrame:
    """The residuals at each scale, with the first-order term and, as a control, without it."""
    jobs = results.grid(ratio=(MOMENT_RATIO, 0.0), eps=SCALES)
    return results.run_study("theory/expansions", residuals, jobs, record=record)


def orders(table: pd.DataFrame) -> pd.DataFrame:
    """The slope of log residual against log ε, for each statement."""
    slopes = {
        "With the ε term" if ratio else "Without it": np.polyfit(
            np.log(rows["eps"]), np.log(rows[list(STATEMENTS)]), 1
        )[0]
        for ratio, rows in table.groupby("ratio")
    }
    return pd.DataFrame(slopes, index=STATEMENTS)


def plot_expansions(table: pd.DataFrame) -> Figure:
    """Residual against ε on logarithmic axes."""
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, name in zip(axes, STATEMENTS, strict=True):
        for ratio, rows in table.groupby("ratio"):
            label = "with the ε term" if ratio else "without it"
            ax.loglog(rows["eps"], rows[name], "o-", label=label)
        ax.set(title=name, xlabel="ε")
        ax.set_xticks(SCALES[::2], [f"{eps:g}" for eps in SCALES[::2]])
        ax.set_xticks([], minor=True)
    axes[0].set_ylabel("largest residual")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _height(x: np.ndarray) -> np.ndarray:
    return 0.4 * np.sin(2 * np.pi * x) + 0.5


def _distance_to_contour(points: np.ndarray) -> np.ndarray:
    x = np.linspace(0, 1, 500)
    return np.hypot(points[:, :1] - x, points[:, 1:] - _height(x)).min(1)


def simulate(seed: int, samples: int, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A uniform source, a target that is 80% on a sine curve, and the operator S between them."""
    rng = np.random.default_rng(seed)
    source, target = rng.uniform(size=(2, samples, 2))
    along = rng.uniform(0.02, 0.98, samples * 4 // 5)
    target[: len(along)] = np.c_[along + rng.uniform(-0.02, 0.02, len(along)), _height(along)]
    return source, target, np.exp(-diffusion_cost(source, None, target, eps=eps))


def run_simulation(seed: int, samples: int, record: bool = False) -> pd.DataFrame:
    """For three seeds and three scales, the shares that Figure 2 shows by eye, in percent."""

    def measure(eps: float, seed: int) -> dict[str, float]:
        source, target, operator = simulate(seed, samples, eps)
        before, after = map(_distance_to_contour, (source, operator @ target))
        on_contour = _distance_to_contour(target) < _NEAR
        return {
            "towards": round(100 * (after < before)[before > _FAR].mean(), 2),
            "stays": round(100 * (operator[before < _NEAR] @ on_contour).mean(), 2),
        }

    jobs = results.grid(eps=(0.1, FIGURE_EPS, 0.4), seed=range(seed, seed + 3))
    settings = {"samples": samples}
    return results.run_study("theory/contour", measure, jobs, settings=settings, record=record)


def plot_simulation(seed: int, samples: int, eps: float) -> Figure:
    """Figure 2: the target's density, the mean step, and walks from on and off the contour."""
    source, target, operator = simulate(seed, samples, eps)
    figure, axes = plt.subplots(2, 2, figsize=(8.5, 7), layout="constrained")
    density, field, *walks = axes.flat

    grid = np.mgrid[0:1:80j, 0:1:80j]
    values = gaussian_kde(target.T, 0.15)(grid.reshape(2, -1)).reshape(80, 80)
    figure.colorbar(density.pcolormesh(*grid, values), label="density")
    density.set_title("(a) The target")

    field.scatter(*target.T, s=2, c="0.7")
    steps = operator[:300] @ target - source[:300]
    field.quiver(*source[:300].T, *steps.T, color="C0", angles="xy", scale_units="xy", scale=1)
    field.set_title("(b) The mean step of S")

    starts = {"(c) From the contour": (0.5, 0.5), "(d) From off the contour": (0.72, 0.55)}
    for ax, (title, place) in zip(walks, starts.items(), strict=True):
        row = np.linalg.norm(source - place, axis=1).argmin()
        order = operator[row].argsort()
        dots = ax.scatter(*target[order].T, c=operator[row, order], s=8, cmap="YlOrRd")
        ax.scatter(*source[row], marker="*", s=220, c="black", edgecolors="white")
        figure.colorbar(dots, label="probability of arriving")
        ax.set_title(title)
    for ax in axes.flat:
        ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="$x_1$", ylabel="$x_2$", aspect="equal")
    return figure


def claims() -> list[BaseClaim]:
    """The three expansions, and the drift towards the contour."""
    expansions, contour = results.recorded("theory/expansions"), results.recorded("theory/contour")
    rows: list[BaseClaim] = []
    for name in STATEMENTS:
        slope = None if expansions.empty else float(orders(expansions)["With the ε term"][name])
        rows.append(
            Check(
                source=name,
                statement="The operator equals its expansion, checked on the circle",
                command=COMMAND,
                published="residual O(ε²)",
                test="slope within 0.2 of 2",
                ours="" if slope is None else f"slope {slope:.2f}",
                holds=None if slope is None else abs(slope - 2) <= 0.2,
            )
        )
    share = None if contour.empty else float(contour.groupby("eps")["towards"].mean()[FIGURE_EPS])
    rows.append(
        Check(
            source="Figure 2",
            statement="S moves source points towards the target's contour",
            command=COMMAND,
            deviations=(f"The paper gives no ε. Ours is {FIGURE_EPS}; at 0.1 the test fails.",),
            published="all points",
            test=f"at least 95% of those over {_FAR} away",
            ours="" if share is None else f"{share:.1f}%",
            holds=None if share is None else share >= 95,
        )
    )
    return rows
