import mne
import numpy as np
import pytest
from scipy.signal import butter, sosfiltfilt

from diffot_lightning import eeg
from diffot_lightning.estimators import TransportClassifier

HANDS = {"T1": "left", "T2": "right"}


def recording(names=("C3", "Cz", "C4")):
    signals = 1e-5 * np.random.default_rng(0).normal(size=(len(names) + 1, 6000))
    info = mne.create_info([*names, "EOG"], 100, ["eeg"] * len(names) + ["eog"])
    raw = mne.io.RawArray(signals, info, verbose=False)
    return raw.set_annotations(mne.Annotations([10, 20, 30, 40], 4, ["T1", "T0", "T2", "T1"]))


def test_it_is_the_papers_preprocessing_and_leaves_the_recording_alone():
    raw = recording()
    before = raw.get_data()
    trials = eeg.covariances(raw, HANDS)
    passed = sosfiltfilt(butter(4, (8, 30), "bandpass", fs=100, output="sos"), before[[0, 2, 1]])
    wanted = [np.cov(passed[:, cue + 50 : cue + 350], bias=True) for cue in (1000, 3000, 4000)]
    np.testing.assert_allclose(trials.covs, wanted, rtol=1e-6)
    assert list(trials.y) == ["left", "right", "left"]
    assert trials.channels == ("C3", "C4", "Cz")
    np.testing.assert_array_equal(raw.get_data(), before)


def test_epochs_and_files_give_what_the_recording_gives(tmp_path):
    raw = recording()
    wanted = eeg.covariances(raw, ["T1", "T2"])
    raw.save(tmp_path / "a_raw.fif", verbose=False)
    epochs = mne.Epochs(raw, event_id=["T1", "T2"], tmin=-2, tmax=6, baseline=None, verbose=False)
    for found in (eeg.covariances(epochs), eeg.covariances(tmp_path / "a_raw.fif", ["T1", "T2"])):
        np.testing.assert_allclose(found.covs * 1e10, wanted.covs * 1e10, atol=1e-5)
        np.testing.assert_array_equal(found.y, wanted.y)


def test_channels_match_by_name_whatever_their_order_or_spelling():
    other = recording(("EEG c3.", "CZ..", "c4", "Pz"))
    other.reorder_channels(other.ch_names[::-1])
    first, second = eeg.match_channels(
        *(eeg.covariances(raw, HANDS) for raw in (recording(), other))
    )
    np.testing.assert_allclose(first.covs, second.covs)
    other.info["bads"] = ["c4"]
    assert eeg.covariances([recording(), other], HANDS).channels == ("C3", "Cz")
    picked = eeg.covariances(other, HANDS, channels=["Cz", "C3"])
    np.testing.assert_allclose(picked.covs[:, 0, 0], first.covs[:, 2, 2])


def test_a_trial_that_is_marked_bad_takes_its_label_with_it():
    raw = recording()
    raw.annotations.append(11, 1, "BAD_blink")
    assert list(eeg.covariances(raw, HANDS).y) == ["right", "left"]


def test_misuse_is_named():
    raw = recording()
    epochs = mne.Epochs(raw, tmin=0, tmax=2, baseline=None, verbose=False)
    for arguments, settings, message in [
        ((raw,), {}, r"has the events \['T0', 'T1', 'T2'\]"),
        ((raw, ["left"]), {}, "has the events"),
        ((raw, ["T1", "t2"]), {}, r"\['t2'\]"),
        ((raw, HANDS), {"channels": ["Oz"]}, r"\['Oz'\] are missing"),
        (([raw, recording(("A", "B"))], HANDS), {}, "share no channel"),
        ((epochs,), {}, "span 0 to 2 s"),
        (([], HANDS), {}, "is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            eeg.covariances(*arguments, **settings)


@pytest.mark.parametrize("reference", [[], "average"])
def test_physionet_goes_from_edf_to_a_cross_subject_prediction(data_dir, reference):
    def load(subject):
        files = [data_dir / f"eeg/eegmmidb/{subject}/{subject}R{run:02}.edf" for run in (4, 8, 12)]
        raws = [mne.io.read_raw(file, preload=True).set_eeg_reference(reference) for file in files]
        return eeg.covariances(raws, HANDS)

    source, target = load("S015"), load("S042")
    model = TransportClassifier().fit(source.covs, source.y).adapt(target.covs)
    assert np.linalg.matrix_rank(target.covs[0]) == (63 if reference else 64)
    assert model.score(target.covs, target.y) > 30 / 45  # which guessing does once in a hundred


def same(found, wanted, rows=slice(None)):
    assert found.channels == wanted.channels
    np.testing.assert_array_equal(found.y, wanted.y[rows])
    np.testing.assert_allclose(found.covs * 1e10, wanted.covs[rows] * 1e10, atol=1e-4)


def test_channels_named_as_something_else_are_left_out_unless_asked_for():
    others = ["VEOG", "EEG EOG-left", "EKG", "ChinEMG", "Trigger", "STI 014", "Status", "ACC_X"]
    raw = recording(("C3", "T7", "AFz", "E12", "A1", "M2", "TP9", *others))
    assert eeg.covariances(raw, HANDS).channels == ("A1", "AFz", "C3", "E12", "M2", "T7", "TP9")
    assert eeg.covariances(raw, HANDS, channels=["C3", "VEOG"]).channels == ("C3", "VEOG")


@pytest.mark.parametrize(
    ("fill", "marked"), [(np.nan, False), (np.inf, True), (1, True), (0, False)]
)
def test_a_gap_or_an_artefact_costs_only_the_trial_that_it_touches(fill, marked):
    raw = recording()
    wanted = eeg.covariances(raw, HANDS)
    for start in (9, 31):
        raw[: 3 if fill == 0 else 1, 100 * start : 100 * start + 30] = fill
        if marked:
            raw.annotations.append(start, 0.3, "bad span")
    same(eeg.covariances(raw.crop(2), HANDS), wanted, [0, 2])


def test_a_trial_across_a_join_is_dropped():
    raw = recording()
    raw.annotations.append(11, 20, "boundary")  # EEGLAB's duration is that of what it cut out
    assert list(eeg.covariances(raw, HANDS).y) == ["right", "left"]


def test_a_repeated_cue_counts_once_and_a_contradicted_one_is_refused():
    raw = recording()
    wanted = eeg.covariances(raw, HANDS)
    raw.annotations.append([10, 30.02], 0, ["T1", "T2"])
    same(eeg.covariances(raw, HANDS), wanted)
    raw.annotations.append(40, 0, "T2")
    with pytest.raises(ValueError, match="at 40 s say both"):
        eeg.covariances(raw, HANDS)


def test_event_names_may_hold_slashes():
    raw = recording()
    wanted = eeg.covariances(raw, HANDS)
    raw.annotations.rename({"T1": "cue/a", "T2": "cue/b", "T0": "cue/a/end"})
    epochs = mne.Epochs(raw, tmin=-2, tmax=6, baseline=None, verbose=False)
    for data in (raw, epochs):
        same(eeg.covariances(data, {"cue/a": "left", "b": "right"}), wanted)
    with pytest.raises(ValueError, match="is both"):
        eeg.covariances(raw, ["a", "end"])


def test_cues_may_come_from_a_trigger_channel():
    raw = recording()
    wanted = eeg.covariances(raw, HANDS)
    raw.set_annotations(None).set_channel_types({"EOG": "stim"}, on_unit_change="ignore")
    raw[3, :] = 0
    raw[3, 1000:1005], raw[3, 3000:3001], raw[3, 4000:4100] = 7, 9, 7
    same(eeg.covariances(raw, {7: "left", 9: "right"}), wanted)


@pytest.mark.parametrize("gain", [1e6, 1e3, 4096])
@pytest.mark.parametrize("position", [0, 2])
def test_a_run_in_another_unit_is_rescaled(gain, position):
    runs = [recording() for _ in range(3)]
    wanted = eeg.covariances(runs, HANDS)
    runs[position].apply_function(lambda x: gain * x)
    same(eeg.covariances(runs, HANDS), wanted)


@pytest.mark.parametrize(
    "spoil", [np.zeros_like, np.ones_like, lambda x: x / 1e3, lambda x: x * 1e6]
)
@pytest.mark.parametrize("start", [0, 2500])
def test_a_channel_that_fails_in_one_run_is_left_out_of_all(spoil, start):
    runs = [recording(), recording()]
    wanted = eeg.covariances(runs, HANDS, channels=["C3", "C4"])
    runs[1][1, start:] = spoil(runs[1].get_data()[1, start:])
    with pytest.warns(UserWarning, match="'cz'"):
        same(eeg.covariances(runs, HANDS), wanted)
    with pytest.raises(ValueError, match="flat or wild"):
        eeg.covariances(runs, HANDS, channels=["C3", "Cz"])


def test_a_channel_of_nan_is_left_out_of_recordings_and_epochs():
    raw = recording()
    wanted = eeg.covariances(raw, HANDS, channels=["C3", "C4"])
    raw[1, :] = np.nan
    for data in (raw, mne.Epochs(raw, tmin=-2, tmax=6, baseline=None, verbose=False)):
        same(eeg.covariances(data, HANDS), wanted)


def test_a_few_motor_channels_carry_a_strong_subject_to_a_weaker_one(data_dir):
    def load(subject):
        files = [data_dir / f"eeg/eegmmidb/{subject}/{subject}R{run:02}.edf" for run in (6, 10, 14)]
        return eeg.covariances(files, HANDS, channels=["C3", "Cz", "C4", "FCz", "CPz", "Pz"])

    source, target = load("S042"), load("S001")
    model = TransportClassifier().fit(source.covs, source.y).adapt(target.covs)
    assert model.score(target.covs, target.y) > 0.85


def session(seed):
    """A run of six electrodes that share three sources. A hand's trials weaken one source."""
    rng, y = np.random.default_rng(seed), np.arange(16) % 2
    sources = rng.normal(size=(3, 16, 400))
    sources[y, np.arange(16)] *= 0.6
    mixing = np.random.default_rng(0).uniform(0, 1, (6, 3))
    signals = mixing @ sources.reshape(3, -1) + 0.05 * rng.normal(size=(6, 6400))
    info = mne.create_info(["C3", "C4", "Cz", "Fz", "Oz", "Pz"], 100, "eeg")
    raw = mne.io.RawArray(1e-5 * signals, info, verbose=False)
    return raw.set_annotations(mne.Annotations(4 * np.arange(16), 4, np.array(["T1", "T2"])[y]))


@pytest.mark.parametrize(
    "remix",
    [
        np.eye(6) - 1 / 6,  # an average reference
        np.diag([1, 1, 30, 1, 1, 1]),
        np.diag([1, -1, 1, 1, 1, 1]),
        np.eye(6)[[0, 1, 1, 3, 4, 5]],  # two electrodes bridged by gel
    ],
)
def test_a_run_with_another_montage_is_recentred_and_the_others_are_untouched(remix):
    runs = [session(seed) for seed in (1, 2, 3)]
    clean = eeg.covariances(runs, HANDS)
    runs[1][:] = remix @ runs[1].get_data()
    with pytest.warns(UserWarning, match=r"\[1\] seem to have another reference"):
        found = eeg.covariances(runs, HANDS)
    np.testing.assert_array_equal(found.covs[:16], clean.covs[:16])
    ratios = np.linalg.eigvals(np.linalg.solve(clean.covs.mean(0), found.covs[16:32].mean(0)))
    np.testing.assert_allclose(ratios, 1, atol=0.2)
    source = eeg.covariances(session(4), HANDS)
    model = TransportClassifier().fit(source.covs, source.y).adapt(found.covs)
    assert model.score(found.covs, found.y) > 0.9


def test_a_small_gain_is_undone_unless_the_runs_are_of_different_tasks():
    runs = [recording() for _ in range(3)]
    wanted = eeg.covariances(runs, HANDS)
    runs[1].apply_function(lambda x: 3 * x)
    same(eeg.covariances(runs, HANDS), wanted)
    runs[1].annotations.rename({"T1": "shut", "T2": "shut"})
    found = eeg.covariances(runs, [*HANDS, "shut"])
    np.testing.assert_allclose(found.covs[3:6], 9 * wanted.covs[3:6], rtol=1e-6)


def test_padded_events_and_reference_suffixes_match_their_plain_names():
    other = recording(("EEG C3-REF", "EEG CZ-REF", "EEG C4-REF"))
    other.annotations.rename({"T1": "T1 "})
    same(eeg.covariances([recording(), other], HANDS), eeg.covariances([recording()] * 2, HANDS))
