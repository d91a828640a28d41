import numpy as np
import pytest
import sklearn
from scipy.io import savemat
from sklearn.svm import SVC

from diffot_lightning.estimators import DiffusionTransport, TransportClassifier
from diffot_lightning.replication.chapters import eeg, multi_source
from diffot_lightning.replication.claims import Verdict
from diffot_lightning.replication.datasets import eeg as eeg_data
from diffot_lightning.replication.protocols.eeg import Experiment, splits
from diffot_lightning.replication.protocols.eeg_methods import Domain, make_method
from diffot_lightning.replication.reports import eeg as eeg_report


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


def signals(rng, channels, rate, cues, y, length):
    """Noise in which, for 0.5 to 3.5 s after each cue, the channel of its class is louder."""
    X = 10 * rng.normal(size=(length, channels))
    for cue, label in zip(cues, y, strict=True):
        X[cue + rate // 2 : cue + 7 * rate // 2, label] *= 3
    return X * rng.uniform(0.5, 2, channels)


@pytest.fixture(scope="module")
def competition(tmp_path_factory):
    """Small files in the official layouts of BCI Competition IV's data sets 1 and 2a."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    first, second = folder / "eeg/bci4_1", folder / "eeg/bci4_2a/MNE-bnci-data/001-2014"
    first.mkdir(parents=True)
    second.mkdir(parents=True)
    for letter in "abg":
        cues, y = 100 + 500 * np.arange(16), np.arange(16) % 2
        names = np.array(["AF3", "C3", "Cz", "C4", "CP1", "CP2", "Pz"], dtype=object)
        contents = {
            "cnt": (10 * signals(rng, 7, 100, cues, y, 8200)).astype(np.int16),
            "mrk": {"pos": cues + 1, "y": 2.0 * y - 1},
            "nfo": {"fs": 100, "clab": names, "classes": np.array(["left", "foot"], dtype=object)},
        }
        savemat(first / f"BCICIV_calib_ds1{letter}.mat", contents)
    for name in ("A01T", "A01E", "A03T", "A03E"):
        starts, y = 250 + 1500 * np.arange(12), np.arange(12) % 4
        runs = [{"X": np.zeros((500, 25)), "trial": [], "y": [], "fs": 250}]
        for _ in range(2):
            X = signals(rng, 25, 250, starts + 500, y, 18500)
            runs.append({"X": X, "trial": starts + 1, "y": y + 1, "fs": 250})
        savemat(second / f"{name}.mat", {"data": np.array(runs, dtype=object)})
    return folder


@pytest.mark.parametrize(
    ("task", "protocol", "pairs"),
    [
        ("mi1", "cross-subject", 6),
        ("mi2", "cross-subject", 2),
        ("mi2-four-class", "cross-subject", 4),
        ("mi2-four-class", "cross-session", 4),
    ],
)
def test_the_competitions_files_run_end_to_end(competition, task, protocol, pairs):
    runs, _ = eeg.run(data=competition, task=task, protocol=protocol, methods="ot,diffusion-ot")
    assert len(runs) == 2 * pairs
    assert runs.groupby("method")["accuracy"].mean().min() > 90


def test_leaving_one_out_runs_on_the_competitions_files(competition):
    table = multi_source.run(data=competition, task="mi1")["mi1"]
    assert list(table.columns) == [1, 2, 7, "Mean"]
    assert table["Mean"][["WBT", "Diffusion-WBT", "RA-MDRM"]].min() > 90


def test_the_window_of_2a_starts_from_the_cue_and_not_from_the_trial(competition):
    cohort = eeg_data.load("mi2", competition)
    power = cohort.covs[cohort.subject == 1].diagonal(axis1=1, axis2=2)
    y = cohort.y[cohort.subject == 1]
    assert cohort.covs.shape == (24, 22, 22)
    assert 7 < (power[y == 1].sum(0) / power[y == 2].sum(0)).max() < 14  # 3², up to each run's gain


def test_every_method_learns_and_none_reads_the_targets_labels():
    experiment = Experiment("simulated", "cross-session")
    source, target = experiment.domains[2, 1], experiment.domains[2, 2]
    for name in eeg.TITLES:
        predicted = make_method(name, experiment.settings)(
            [source], Domain(target.covs, 0 * target.y)
        )
        assert (predicted == target.y).mean() > (0.45 if name == "csp-lda" else 0.7), name
    assert not sklearn.get_config()["enable_metadata_routing"]


def test_cached_tangent_vectors_give_what_the_estimator_gives_on_matrices():
    experiment = Experiment("simulated", "cross-subject")
    source, target = experiment.domains[1, 1], experiment.domains[2, 1]
    model = TransportClassifier(DiffusionTransport(eps=(0.9, 2, 2), reg=0.02), SVC(kernel="linear"))
    np.testing.assert_array_equal(
        make_method("diffusion-ot", experiment.settings)([source], target),
        model.fit(source.covs, source.y).adapt(target.covs).predict(target.covs),
    )


def test_no_split_has_its_target_among_its_sources():
    keys = [(1, "a"), (1, "b"), (2, "a"), (3, "a")]
    assert list(splits(keys, "cross-session")) == [([keys[1]], keys[0]), ([keys[0]], keys[1])]
    assert next(splits(keys, "leave-one-out")) == (keys[2:], keys[0])
    assert len(list(splits(keys, "cross-subject"))) == 6


def test_a_users_own_archive_may_name_its_subjects_and_classes(tmp_path):
    cohort, file = eeg_data.simulate(), tmp_path / "my lab.npz"
    y, subject = np.array(["left", "right"])[cohort.y], np.char.add("p", cohort.subject.astype(str))
    np.savez(file, covs=cohort.covs, y=y, subject=subject, session=cohort.session)
    theirs, ours = (eeg.run(task=task, methods="ot")[0] for task in (str(file), "simulated"))
    assert list(theirs["accuracy"]) == list(ours["accuracy"])
    for arrays, message in [
        ({"y": y}, r"Add \['subject'\]"),
        ({"y": y[1:], "subject": subject}, "239 in 'y'"),
        ({"y": y.astype(object), "subject": subject}, "not safe to load"),
    ]:
        np.savez(file, covs=cohort.covs, **arrays)
        with pytest.raises(ValueError, match=message):
            eeg.run(task=str(file))


@pytest.mark.parametrize("task", [task for task in eeg_data.TASKS if task != "simulated"])
def test_missing_data_says_what_belongs_where(tmp_path, task):
    with pytest.raises(FileNotFoundError, match="Put "):
        eeg_data.load(task, tmp_path)


def test_with_nothing_recorded_every_claim_is_not_run():
    assert {claim.verdict for claim in eeg.claims() + multi_source.claims()} == {Verdict.NOT_RUN}
    assert eeg_report.table_3("cross-subject").loc["Diffusion-OT", ("MI2", "quoted")] == 70.41


@pytest.mark.parametrize(
    ("protocol", "floors"),
    [
        ("cross-subject", {"diffusion-ot": 69.5}),
        ("leave-one-out", {"wbt": 75, "diffusion-wbt": 75}),
    ],
)
def test_table_3_on_bci_iv_2a(data_dir, protocol, floors):
    runs = Experiment("mi2-reconstructed", protocol, data_dir).compare(list(floors))
    assert runs["target"].nunique() == 9
    for method, floor in floors.items():
        assert runs[runs["method"] == method]["accuracy"].mean() >= floor


def test_downloads_go_to_the_data_folder_and_leave_the_home_alone(tmp_path, monkeypatch):
    home, asked = tmp_path / "home", []
    home.mkdir()
    for name in ("HOME", "_MNE_FAKE_HOME_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setattr("pooch.retrieve", lambda url, _, name, path: asked.append(path / name))
    with pytest.raises(FileNotFoundError):  # nothing was really fetched
        eeg_data.load("mi2", tmp_path / "data", download=True)
    assert asked == [tmp_path / f"data/eeg/bci4_2a/A0{k}T.mat" for k in range(1, 10)]
    assert [path for path in home.rglob("*") if path.is_file() or path.name == "mne_data"] == []
