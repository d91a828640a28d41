"""The plots reach Weights & Biases and MLflow, through their real back ends on local files."""

import numpy as np
import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from diffot_lightning import DiffusionOT, plots
from tests.training.kit import Plain, domains, loader, mlp, trainer

XS, YS, XT = domains(m=40)
NAMES = ["embeddings", "mass_per_class", "plan"]


@pytest.fixture(autouse=True)
def _nothing_leaves_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")


def fit(logger, target=None, steps=4):
    adapt = DiffusionOT(target or loader(XT, batch_size=10))
    run = trainer(adapt, plots.AlignmentPlots(2), logger=logger, max_steps=steps)
    run.fit(Plain(mlp()), loader(XS, YS))
    return adapt


def assert_shows(path, figure):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    np.testing.assert_array_equal(Image.open(path), np.asarray(canvas.buffer_rgba())[..., :3])


def test_plots_reach_mlflow(tmp_path):
    pytest.importorskip("mlflow")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    adapt, client = fit(logger), logger.experiment
    folders = [item.path for item in client.list_artifacts(logger.run_id, "diffot")]
    assert folders == [f"diffot/{name}" for name in NAMES]
    _, last = (item.path for item in client.list_artifacts(logger.run_id, "diffot/plan"))
    assert_shows(client.download_artifacts(logger.run_id, last), plots.plot_plan(adapt.alignment))


def test_each_of_several_targets_has_its_own_plots(tmp_path):
    pytest.importorskip("mlflow")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    adapt = fit(logger, {"night": loader(XT[:20]), "rain": loader(XT[20:])}, steps=2)
    for name, alignment in adapt.alignments.items():
        (item,) = logger.experiment.list_artifacts(logger.run_id, f"diffot/{name}/embeddings")
        path = logger.experiment.download_artifacts(logger.run_id, item.path)
        assert_shows(path, plots.plot_embeddings(alignment))
    assert list(adapt.alignments) == ["night", "rain"]


def test_plots_reach_weights_and_biases(tmp_path):
    wandb = pytest.importorskip("wandb")
    # With these, the client does not look into the machine that it runs on.
    settings = wandb.Settings(
        x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
    )
    try:
        adapt = fit(WandbLogger(save_dir=tmp_path, offline=True, settings=settings))
    finally:
        wandb.teardown()
    saved = sorted(tmp_path.glob("wandb/offline-run-*/files/media/images/diffot/*.png"))
    assert [path.name.rsplit("_", 2)[0] for path in saved] == sorted(NAMES * 2)
    assert_shows(saved[-1], plots.plot_plan(adapt.alignment))
