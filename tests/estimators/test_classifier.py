import pickle
import subprocess
import sys

import numpy as np
import ot
import pandas as pd
import pytest
import sklearn
import torch
from pyriemann.estimation import Covariances
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_digits, make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from diffot_lightning.estimators import BarycenterTransport, DiffusionTransport, TransportClassifier


@pytest.mark.filterwarnings("ignore::diffot_lightning.estimators.NotAdaptedWarning")
@parametrize_with_checks(
    [TransportClassifier(), TransportClassifier(DiffusionTransport(), LogisticRegression())]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def stack(Xs, ys, Xt, filler=-1):
    domain = np.repeat([1, -1], [len(Xs), len(Xt)])
    return np.concatenate([Xs, Xt]), [*ys, *[filler] * len(Xt)], domain


def test_given_both_parts_it_runs_only_those(blobs):
    Xs, ys, Xt, _ = blobs
    transport, classifier = DiffusionTransport(eps=1, reg=0.1), LogisticRegression()
    model = TransportClassifier(transport, classifier).fit(*stack(Xs, ys, Xt))
    by_hand = clone(classifier).fit(clone(transport).fit_transform(Xs, ys, Xt), ys)
    np.testing.assert_allclose(model.predict_proba(Xt), by_hand.predict_proba(Xt))
    assert not hasattr(transport, "coupling_")


@pytest.mark.parametrize(
    "model",
    [
        TransportClassifier(),
        TransportClassifier(classifier=KNeighborsClassifier()),
        TransportClassifier(BarycenterTransport(), SVC()),
        TransportClassifier(ot.da.EMDTransport(), SVC()),
    ],
)
def test_adapting_repairs_a_shift(blobs, model):
    Xs, ys, Xt, yt = blobs
    model = clone(model).fit(Xs, ys)
    assert model.score(Xt, yt) < 0.7
    assert model.adapt(Xt).score(Xt, yt) > 0.95


@pytest.mark.parametrize("names", [[-1, 1, 3], ["left", "right", "foot"]])
@pytest.mark.parametrize("filler", [-1, np.nan, None, "unknown"])
def test_labels_on_target_rows_are_ignored(blobs, names, filler):
    Xs, ys, Xt, yt = blobs
    X, y, domain = stack(Xs, [names[k] for k in ys], Xt, filler)
    for labels in (y, pd.Series(y)):
        model = TransportClassifier().fit(X, labels, sample_domain=domain)
        assert list(model.classes_) == sorted(names)
        assert model.score(Xt, np.array(names)[yt]) > 0.95


def test_row_order_containers_and_units_do_not_matter(blobs):
    Xs, ys, Xt, _ = blobs
    X, y, domain = stack(Xs, ys, Xt)
    wanted = TransportClassifier().fit(X, y, domain).decision_function(Xt)
    order, units = np.random.default_rng(0).permutation(len(X)), np.logspace(-6, 6, 5)
    tensors = (torch.tensor(values)[order] for values in (X * units, y, domain))
    found = TransportClassifier().fit(*tensors).decision_function((Xt * units).tolist())
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=0.05)


def test_wide_data_that_no_plane_separates_gets_the_kernel():
    X, y = make_circles(400, noise=0.05, factor=0.4, random_state=0)
    X = X @ np.random.default_rng(0).normal(size=(2, 120))
    assert TransportClassifier().fit(X[:200], y[:200]).adapt(X[200:]).score(X[200:], y[200:]) > 0.95


def test_leave_one_subject_out_keeps_nothing_of_the_last_subject(subject, covs):
    (a, ya), (b, yb) = subject(0), subject(1, 30)
    X, y, domain = covs(np.concatenate([a, b])), np.r_[ya, yb], np.repeat([1, 2], [40, 30])
    model = TransportClassifier().fit(X, y, sample_domain=domain)
    for seed in (2, 3, 4):
        signals, yt = subject(seed, 60)
        seen, later = covs(signals[:30]), covs(signals[30:])
        fresh = TransportClassifier().fit(
            np.concatenate([X, seen]), np.r_[y, np.zeros(30)], np.r_[domain, np.full(30, -7)]
        )
        model = pickle.loads(pickle.dumps(model.adapt(seen)))
        one_by_one = np.concatenate([model.decision_function(trial[None]) for trial in later])
        np.testing.assert_allclose(one_by_one, fresh.decision_function(later))
        assert model.score(later, yt[30:]) > 0.95
    assert model.score(X, y, sample_domain=domain) > 0.95
    with pytest.raises(ValueError, match="Domain 9 was not fitted"):
        model.predict(X[:1], sample_domain=[9])


def test_several_targets_are_each_recentred(subject, covs):
    X = np.concatenate([covs(subject(seed)[0]) for seed in range(3)])
    y, domain = np.arange(120) % 2, np.repeat([1, -1, -2], 40)
    model = TransportClassifier().fit(X, y, domain)
    assert model.score(X, y, sample_domain=domain) > 0.95
    with pytest.raises(ValueError, match="Several targets"):
        model.predict(X)


def average_reference(signals, rng):
    return signals - signals.mean(1, keepdims=True)


def remove_components(signals, rng):
    kept = np.linalg.qr(np.eye(16) + 0.1 * rng.normal(size=(16, 16)))[0][:, :13]
    return kept @ kept.T @ signals


def short_window(signals, rng):
    return signals[..., :14]


def dead_channel(signals, rng):
    return signals * (np.arange(16) != rng.integers(2, 16))[:, None]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "spoil", [average_reference, remove_components, short_window, dead_channel]
)
def test_singular_covariances_in_differing_units(subject, covs, spoil, dtype):
    rng = np.random.default_rng(0)
    (source, ys), (target, yt) = subject(0, 80, 16), subject(1, 80, 16)
    Cs, Ct = covs(spoil(source, rng)).astype(dtype), covs(1e-6 * spoil(target, rng)).astype(dtype)
    assert np.linalg.matrix_rank(Ct).max() < 16
    assert TransportClassifier().fit(Cs, ys).adapt(Ct).score(Ct, yt) > 0.85


def test_a_pipeline_routes_sample_domain_after_covariances(subject):
    (source, ys), (target, yt) = subject(0), subject(1)
    transport = DiffusionTransport(metric="logeuclid", reg=0.02)
    pipeline = make_pipeline(Covariances(), TransportClassifier(transport, SVC(kernel="linear")))
    X, y, domain = stack(source, ys, target)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline.set_params(transportclassifier__transport__eps=0.5).fit(X, y, sample_domain=domain)
        assert pipeline.score(target, yt) > 0.95
    assert pipeline[-1].transports_[0].eps == 0.5
    assert pipeline[-1].transports_[0].coupling_.shape == (40, 40)


def test_it_has_the_methods_that_its_classifier_has():
    assert not hasattr(TransportClassifier(classifier=SVC()), "predict_proba")
    assert hasattr(TransportClassifier(classifier=SVC()), "decision_function")
    assert not hasattr(TransportClassifier(classifier=KNeighborsClassifier()), "decision_function")


def test_misuse_is_named(blobs, subject, covs):
    Xs, ys, Xt, _ = blobs
    for domain, message in [
        (-np.ones(45), "negative throughout"),
        ([0.5] * 45, "whole number"),
        ([1] * 44, "sample_domain has shape"),
        ([1] * 44 + [-1], "1 sample.* for 3 classes"),
    ]:
        with pytest.raises(ValueError, match=message):
            TransportClassifier().fit(Xs, ys, domain)
    with pytest.raises(ValueError, match="X_target is empty"):
        TransportClassifier().fit(Xs, ys).adapt(Xt[:0])
    with pytest.raises(ValueError, match="a classifier is the second argument"):
        TransportClassifier(SVC()).fit(Xs, ys)
    signals, y = subject(0)
    with pytest.raises(ValueError, match="5 channels, but the source has 6"):
        TransportClassifier().fit(covs(signals), y).adapt(covs(signals[:, :5]))


def test_vectors_need_no_eeg_library():
    script = (
        "import sys, numpy as np\n"
        "from diffot_lightning.estimators import TransportClassifier\n"
        "X = np.random.default_rng(0).normal(size=(20, 3))\n"
        "TransportClassifier().fit(X, X[:, 0] > 0).adapt(X + 1).predict(X)\n"
        "assert not {'mne', 'pyriemann', 'skada'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_a_target_that_differs_only_in_class_shares_is_left_alone(load):
    X, y = load(return_X_y=True)
    Xt, yt = X[1:600:2], y[1:600:2]
    skewed = (yt < y.max() / 2) | (np.arange(len(yt)) % 5 == 0)
    Xt, yt, model = Xt[skewed], yt[skewed], TransportClassifier().fit(X[:600:2], y[:600:2])
    before = model.score(Xt, yt)
    assert model.adapt(Xt).score(Xt, yt) >= before > 0.85
    assert model.set_params(recenter=True).adapt(Xt).score(Xt, yt) < before - 0.05
