import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from scipy.io import savemat

from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.protocols import wbt


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


def write_task(folder, task, file, keys):
    """Four small domains, each far from the others, in the authors' layout."""
    rng, (stem, names), y = np.random.default_rng(0), wbt_data.TASKS[task], np.arange(15) % 3
    centres, folds = rng.normal(size=(3, 20)), {}
    for k, name in enumerate(names):
        path = folder / "wbt" / file.format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        X = centres[y] + 0.1 * rng.normal(size=(15, 20)) + rng.normal(size=20)
        savemat(path, dict(zip(keys, (X, y[:, None] + 1), strict=True)))
        rows = 15 * k + np.arange(15).reshape(5, 3)
        folds[f"Domain {k + 1}"] = {f"Fold {f + 1}": rows[f].tolist() for f in range(5)}
    index = folder / f"wbt/{stem}_crossval_index.json"
    index.write_text(json.dumps(folds))
    return index


@pytest.mark.parametrize(
    ("task", "file", "keys"),
    [
        ("objects", "office_caltech_decaf6/{}_decaf.mat", ("feas", "labels")),
        ("faces", "pie/{}.mat", ("fea", "gnd")),
    ],
)
def test_the_image_tasks_run_end_to_end(tmp_path, task, file, keys):
    index = write_task(tmp_path, task, file, keys)
    runs = wbt.run(task, ["source-only", "wbt"], data=tmp_path)
    means = runs.groupby("method")[["accuracy", "w1"]].mean()
    assert len(runs) == 2 * 4 * 5
    assert means["accuracy"]["wbt"] > 95
    assert means["w1"]["wbt"] < means["w1"]["source-only"] / 5
    index.write_text(index.read_text().replace("[0, 1, 2]", "[0, 1]"))
    with pytest.raises(ValueError, match="do not cover the 15 rows of domain 1"):
        wbt_data.load(task, tmp_path)


def test_the_copy_of_the_faces_is_stacked_as_the_folds_expect(data_dir):
    faces = wbt_data.load(wbt_data.FACES_COPY, data_dir)
    assert list(dict.fromkeys(faces.domain)) == ["PIE07", "PIE29", "PIE05", "PIE09"]
    Xs, _, Xt, yt = faces.split("PIE05")
    assert [len(X) for X in (*Xs, Xt)] == [1629, 1632, 1632, 3332]
    assert (Xt.shape[1], len(set(yt))) == (32 * 32, 68)


def test_the_wasserstein_term_of_shifted_copies_is_their_mean_shift():
    X = np.random.default_rng(0).normal(size=(20, 2))
    assert wbt.wasserstein_term([np.add(X, [3, 4]), np.add(X, [0, 1])], X) == pytest.approx(3)


def test_a_download_is_checked_and_leaves_out_one_fold(data_dir, tmp_path, monkeypatch):
    handler = partial(SimpleHTTPRequestHandler, directory=data_dir / "wbt")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(wbt_data, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Xs, _, Xt, _ = wbt_data.load("music-speech", tmp_path, download=True).split("f16", 5)
        server.shutdown()
    assert [X.shape for X in (*Xs, Xt)] == [(100, 57)] * 5


SHORT = pytest.mark.xfail(reason="94.7 against 96.87; POT gives 94.5 to 95.1")


@pytest.mark.parametrize(
    "target", ["buccaneer2", "destroyerengine", "f16", pytest.param("factory2", marks=SHORT)]
)
def test_music_speech_is_within_two_points_of_the_supplement(data_dir, target):
    benchmark = wbt_data.load("music-speech", data_dir)
    score = partial(wbt.score_fold, benchmark, "music-speech", "wbt", target)
    scores = [score(fold, trees=wbt.PAPER_TREES)["accuracy"] for fold in wbt_data.FOLDS]
    assert np.mean(scores) == pytest.approx(wbt.TABLE_1["music-speech"][target].mean, abs=2)
