"""Adapting must not be worse than not adapting."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

from diffot_lightning import DiffusionTransport, TransportClassifier
from diffot_lightning.replication.datasets import wbt
from diffot_lightning.replication.datasets.estimator_pairs import READERS
from diffot_lightning.replication.datasets.moons import moons


def halves(load):
    X, y = load(return_X_y=True)
    Xs, Xt, ys, yt = train_test_split(X[:700], y[:700], test_size=0.5, random_state=3)
    return Xs, ys, Xt, yt


def skew(X, y):
    """Keep the upper classes, and one row in eight of the others."""
    kept = (y > y.max() / 2) | (np.arange(len(y)) % 8 == 0)
    return X[kept], y[kept]


def recalibrated(X):
    """As another instrument would read them."""
    rng = np.random.default_rng(0)
    return X * rng.uniform(0.5, 2, X.shape[1]) + 3 * X.std(0) * rng.normal(size=X.shape[1])


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_digits])
@pytest.mark.parametrize("classifier", [None, KNeighborsClassifier()])
def test_nothing_moves_unless_more_than_the_shares_has_changed(load, classifier):
    Xs, ys, Xt, yt = halves(load)
    model = TransportClassifier(classifier=classifier).fit(Xs, ys)
    targets = [(Xt, yt), skew(Xt, yt), (Xt[yt == 1], yt[yt == 1])]
    for (X, y), before in [(target, model.score(*target)) for target in targets]:
        assert model.adapt(X).score(X, y) >= before - 0.03
        assert model.transports_ == []


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer, load_digits])
def test_a_target_that_is_both_shifted_and_skewed_is_repaired(load):
    Xs, ys, Xt, yt = halves(load)
    Xt, yt = skew(recalibrated(Xt), yt)
    assert TransportClassifier().fit(Xs, ys).adapt(Xt).score(Xt, yt) > 0.85


@pytest.mark.parametrize("spoilt", ["source", "target"])
@pytest.mark.parametrize("cells", [np.s_[:1], np.s_[:8, 4], np.s_[:15, ::2]])
def test_sentinels_spoil_no_other_row(spoilt, cells):
    Xs, ys, Xt, yt = halves(load_breast_cancer)
    Xt = recalibrated(Xt)
    {"source": Xs, "target": Xt}[spoilt][cells] = -9999
    assert TransportClassifier().fit(Xs, ys).adapt(Xt).score(Xt[15:], yt[15:]) > 0.93


def test_a_rare_class_that_lies_far_out_is_no_outlier():
    X, y = np.random.default_rng(0).normal(size=(600, 4)), np.arange(600) % 30 == 0
    X[y] += 50
    model = TransportClassifier().fit(X[:300], y[:300]).adapt(X[300:] + 20)
    assert model.score(X[300:] + 20, y[300:]) == 1


def test_wild_trials_spoil_no_others(subject, covs):
    (source, ys), (target, yt) = subject(0), subject(1)
    source[:2, 0] *= 1e5
    target[:5, 1] *= 1e4
    model = TransportClassifier().fit(covs(source), ys).adapt(covs(target))
    assert model.score(covs(target[5:]), yt[5:]) > 0.95


def test_sources_with_other_shares_are_not_pulled_apart():
    rng, parts = np.random.default_rng(0), []
    for offset, share in (0, 0.9), (10, 0.1), (-7, 0.5):
        y = rng.random(200) < share
        parts.append((rng.normal(size=(200, 5)) + 1.5 * y[:, None] + offset, y))
    X, y = map(np.concatenate, zip(*parts, strict=True))
    model = TransportClassifier().fit(X, y, np.repeat([1, 2, -1], 200))
    assert model.score(*parts[2]) > 0.9  # the best rule has 0.95


@pytest.mark.parametrize("classifier", [None, LogisticRegression()])
def test_known_shares_repair_a_target_of_two_classes_in_ten(classifier):
    Xs, ys, Xt, yt = halves(load_digits)
    kept = np.isin(yt, [3, 8])
    Xt, yt = recalibrated(Xt)[kept], yt[kept]
    found = []
    for shares in ({3: 5, 8: 5}, [0, 0, 0, 0.5, 0, 0, 0, 0, 0.5, 0]):
        model = TransportClassifier(classifier=classifier, class_shares=shares).fit(Xs, ys)
        found.append(model.adapt(Xt).predict_proba(Xt))
        assert model.score(Xt, yt) > 0.9
        assert (model.decision_function(Xt).argmax(1) == model.predict(Xt)).all()
    np.testing.assert_allclose(*found)
    np.testing.assert_allclose(found[0][:, [3, 8]].sum(1), 1)


def test_known_shares_weigh_the_plan_and_recentre_covariances(subject, covs):
    (source, ys), (target, yt) = subject(0), subject(1, 80)
    Ct, yt = skew(covs(target), yt)
    for parts in (), (DiffusionTransport(), LogisticRegression()):
        model = TransportClassifier(*parts, class_shares=np.bincount(yt)).fit(covs(source), ys)
        assert model.adapt(Ct).score(Ct, yt) > 0.97
        mass = model.transports_[0].coupling_.sum(1)
        assert mass[ys == 1].sum() == pytest.approx(yt.mean(), abs=1e-3)
    model.set_params(class_shares="source").adapt(Ct)
    assert model.transports_[0].coupling_[ys == 1].sum() == pytest.approx(0.5, abs=1e-3)
    assert set(model.set_params(class_shares={0: 1}).adapt(Ct).predict(Ct)) == {0}


@pytest.mark.parametrize(
    "shares", ["even", [1, 2], [1, -1, 1], [0, 0, 0], {"a": 1}, [1, np.nan, 1]]
)
def test_impossible_shares_are_refused(blobs, shares):
    with pytest.raises(ValueError, match="class_shares"):
        TransportClassifier(class_shares=shares).fit(*blobs[:2])


@pytest.mark.parametrize("separation", [0.1, 0.3])
def test_confidence_follows_accuracy_on_a_new_domain(separation):
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    Xs, Xt = rng.normal(size=(2, 400, 120)) + separation * y[:, None]
    Xt += 2 * rng.normal(size=120)
    model = TransportClassifier().fit(Xs, y).adapt(Xt)
    assert model.predict_proba(Xt).max(1).mean() == pytest.approx(model.score(Xt, y), abs=0.07)


def test_a_subject_with_nine_trials_in_ten_of_one_hand_is_not_harmed(data_dir):
    with np.load(data_dir / "eeg/bci4_2a_T_leftright_covs.npz") as file:
        X, y, subject = file["covs"], file["y"], file["subject"]
    rows = (subject == 3) & ((y == 1) | (np.arange(len(y)) % 9 == 0))
    model = TransportClassifier().fit(X[subject == 1], y[subject == 1])
    before = model.score(X[rows], y[rows])
    assert model.adapt(1e-12 * X[rows]).score(1e-12 * X[rows], y[rows]) >= before - 0.03 > 0.8


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer])
def test_a_third_of_the_rows_may_be_blank(load):
    Xs, ys, Xt, yt = halves(load)
    real = np.arange(len(yt)) % 3 > 0
    model = TransportClassifier().fit(Xs, ys)
    before = model.score(Xt[real], yt[real])
    assert model.adapt(Xt * real[:, None]).score(Xt[real], yt[real]) >= before - 0.03


@pytest.mark.parametrize("kind", ["one class", "short", "repeated"])
def test_a_small_target_that_has_drifted_a_little_is_not_harmed(kind):
    Xs, ys, Xt, yt = halves(load_digits)
    Xt = Xt + 0.3 * Xs.std(0) * np.random.default_rng(0).normal(size=64)
    rows = {"one class": yt == 4, "short": slice(20), "repeated": np.arange(150) % 15}[kind]
    model = TransportClassifier().fit(Xs, ys)
    before = model.score(Xt[rows], yt[rows])
    assert model.adapt(Xt[rows]).score(Xt[rows], yt[rows]) >= before - 0.03


def test_overlapping_classes_in_other_shares_are_not_evened_out():
    rng = np.random.default_rng(0)
    ys, yt = rng.random((2, 400)) < [[0.3], [0.8]]
    Xs, Xt = rng.normal(size=(2, 400, 10)) + 0.5 * np.array([ys, yt])[..., None]
    Xt[:, :2] += [1, -1]  # a real shift, across the direction that joins the classes
    model = TransportClassifier().fit(Xs, ys)
    before = model.score(Xt, yt)
    assert model.adapt(Xt).score(Xt, yt) >= before
    assert model.set_params(recenter=True).adapt(Xt).score(Xt, yt) < before - 0.05


def test_a_target_of_few_classes_is_not_cut_up_along_its_sub_clusters():
    rng = np.random.default_rng(0)
    centres, styles = 2 * rng.normal(size=(12, 20)), rng.normal(size=(12, 5, 20))
    ys, yt = np.arange(360) % 12, np.arange(300) % 2
    Xs = centres[ys] + 0.5 * rng.normal(size=(360, 20))
    Xt = centres[yt] + styles[yt, np.arange(300) % 5] + 0.5 * rng.normal(size=(300, 20))
    assert TransportClassifier().fit(Xs, ys).adapt(Xt).score(Xt, yt) > 0.95


@pytest.mark.parametrize(
    ("name", "pair", "least"),
    [
        ("census", "Male→Female", -0.01),  # the counts are true, and the classes overlap
        ("new subjects", "subject01→subject16", -0.01),  # tighter classes, with wrong names
        ("surf", "amazon→dslr", 0.08),  # too noisy for any account to win
    ],
)
def test_counts_are_overturned_only_on_evidence_and_wide_rows_move_without_that(
    data_dir, name, pair, least
):
    Xs, ys, Xt, yt = READERS[name](data_dir)[0][pair]
    model = TransportClassifier().fit(Xs, ys)
    before = model.score(Xt, yt)
    assert model.adapt(Xt).score(Xt, yt) >= before + least


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_wide_rows_of_a_few_classes_are_not_moved_onto_the_others(data_dir, classes):
    pairs = READERS["office-31"](data_dir)[0]
    for Xs, ys, Xt, yt in pairs["amazon→webcam"], pairs["webcam→dslr"]:
        Xt, yt = Xt[yt < classes], yt[yt < classes]
        model = TransportClassifier().fit(Xs, ys)
        before = model.score(Xt, yt)
        assert model.adapt(Xt).score(Xt, yt) >= before - 0.01


@pytest.mark.parametrize("digit", [0, 4, 6])
def test_one_class_with_a_large_offset_is_not_spread_over_the_others(digit):
    Xs, ys, Xt, yt = halves(load_digits)
    Xt = Xt[yt == digit] + 1.5 * Xs.std(0) * np.random.default_rng(0).normal(size=Xs.shape[1])
    model, yt = TransportClassifier().fit(Xs, ys), yt[yt == digit]
    before = model.score(Xt, yt)
    assert model.adapt(Xt).score(Xt, yt) >= before - 0.03 > 0.5


@pytest.mark.parametrize("unit", [0.1, 0.3, 0.5])
def test_a_smaller_unit_is_not_taken_for_the_spread_of_one_class(unit):
    Xs, ys, Xt, yt = halves(load_iris)
    assert TransportClassifier().fit(Xs, ys).adapt(unit * Xt).score(unit * Xt, yt) > 0.85


@pytest.mark.parametrize("angle", [30, 50, 70])
def test_curves_in_a_plane_move_though_no_account_is_tighter(angle):
    Xs, y, Xt = moons(angle, 0)
    model = TransportClassifier().fit(Xs, y)
    before = model.score(Xt, y)
    assert model.adapt(Xt).score(Xt, y) > before + 0.2


def test_a_target_moves_though_several_sources_spread_around_it(data_dir):
    sources, labels, Xt, yt = wbt.load("music-genre", data_dir).split("destroyerengine")
    domains = np.repeat(range(len(sources)), list(map(len, sources)))
    model = TransportClassifier().fit(np.concatenate(sources), np.concatenate(labels), domains)
    before = model.score(Xt, yt)
    assert model.adapt(Xt).score(Xt, yt) > before + 0.2
