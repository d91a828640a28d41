import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest

from diffot_lightning.replication import provenance, results


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A small committed package, with the outputs beside it."""
    package = tmp_path / "package"
    package.mkdir()
    (package / "code.py").write_text("x = 1\n")
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *command], cwd=package, check=True)
    monkeypatch.setattr(provenance, "PACKAGE", package)
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))
    provenance.source_digest.cache_clear()
    yield package
    provenance.source_digest.cache_clear()


def square(seed):
    return {"square": np.int64(seed**2)}


def test_an_interrupted_study_skips_what_has_finished():
    def interrupted(seed):
        if seed == 2:
            raise KeyboardInterrupt
        return square(seed)

    jobs = results.grid(seed=range(4))
    with pytest.raises(KeyboardInterrupt):
        results.run_study("a/b", interrupted, jobs)
    measured = []
    table = results.run_study("a/b", lambda seed: measured.append(seed) or square(seed), jobs)
    assert measured == [2, 3]
    assert table.to_dict("list") == {"seed": [0, 1, 2, 3], "square": [0, 1, 4, 9]}


@pytest.mark.parametrize("change", ["settings", "data", "source"])
def test_a_finished_run_is_not_reused_after_a_change(change, tmp_path, checkout):
    data = tmp_path / "data.bin"
    data.write_bytes(b"one")
    results.run_study("a", lambda: {"value": 1}, [{}], settings={"steps": 1}, data=[data])
    if change == "data":
        data.write_bytes(b"two")
    if change == "source":
        (checkout / "code.py").write_text("x = 2\n")
        provenance.source_digest.cache_clear()
    settings = {"steps": 2 if change == "settings" else 1}
    table = results.run_study("a", lambda: {"value": 2}, [{}], settings=settings, data=[data])
    assert table["value"].tolist() == [2]


def test_studies_that_record_at_the_same_time_lose_no_run():
    def record(first):
        results.run_study("a/b", square, results.grid(seed=range(first, 200, 4)), record=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, range(4)))
    assert sorted(results.recorded("a/b")["seed"]) == list(range(200))


def test_results_change_only_when_asked_and_only_for_the_same_job(tmp_path):
    results.run_study("a", square, results.grid(seed=[2, 3]), record=True)
    data = tmp_path / "data.bin"
    data.write_bytes(b"abc")
    rerun = ("a", lambda seed: [{"square": -1}], [{"seed": 3}])
    results.run_study(*rerun, data=[data])
    assert results.recorded("a")["square"].tolist() == [4, 9]
    results.run_study(*rerun, data=[data], record=True)
    assert results.recorded("a")["square"].tolist() == [4, -1]

    text = (tmp_path / "results/a.json").read_text()
    study = json.loads(text)
    origin = study["origins"][study["runs"][1]["origin"]]
    assert origin["data"]["data.bin"].startswith("ba7816bf8f01cfea")  # SHA-256 of "abc"
    assert origin["versions"]["numpy"] == np.__version__
    assert origin["commit"][:7] in results.describe("a")
    assert str(tmp_path) not in text


def test_recording_refuses_other_settings_and_uncommitted_source(checkout):
    results.run_study("a", square, [{"seed": 1}], settings={"steps": 1}, record=True)
    with pytest.raises(ValueError, match="Delete the file"):
        results.run_study("a", square, [{"seed": 2}], settings={"steps": 2}, record=True)
    (checkout / "code.py").write_text("x = 2\n")
    with pytest.raises(RuntimeError, match=r"code\.py"):
        results.run_study("a", square, [{"seed": 2}], settings={"steps": 1}, record=True)
    assert len(results.recorded("a")) == 1


def test_a_study_that_was_never_recorded_is_empty():
    assert results.recorded("nothing").empty
    assert "not been recorded" in results.describe("nothing")


def test_a_wheel_writes_to_the_working_folder_and_records_its_version(checkout, monkeypatch):
    installed, here = checkout / "environment/package", checkout.parent / "work"
    installed.mkdir(parents=True)  # inside a repository that is not its own
    here.mkdir()
    monkeypatch.setattr(provenance, "PACKAGE", installed)
    monkeypatch.delenv("DIFFOT_OUTPUT")
    monkeypatch.chdir(here)
    results.run_study("a", square, [{"seed": 2}], record=True)
    assert (here / "results/a.json").exists()
    assert f"`v{version('diffot-lightning')}`" in results.describe("a")
