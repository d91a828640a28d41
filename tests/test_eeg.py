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
