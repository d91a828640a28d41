"""The estimators among scikit-learn, pyRiemann and MOABB."""

import warnings

import numpy as np
import ot
import pandas as pd
import pytest
import sklearn
from pyriemann.classification import MDM
from pyriemann.estimation import Covariances
from pyriemann.tangentspace import TangentSpace
from pyriemann.transfer import TLSplitter, encode_domains
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneGroupOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from diffot_lightning import DiffusionTransport, TransportClassifier, TransportRegressor
from diffot_lightning.estimators import NotAdaptedWarning


@pytest.fixture
def cohort(subject, covs):
    X = np.concatenate([covs(subject(seed)[0]) for seed in range(3)])
    return X, np.arange(120) % 2, np.repeat(["ann", "bob", "cy"], 40)


def test_cross_validation_adapts_or_says_that_it_does_not(cohort):
    X, y, who = cohort
    folds = {"groups": who, "cv": LeaveOneGroupOut(), "error_score": "raise"}
    with pytest.warns(NotAdaptedWarning, match="adapt_on_predict"):
        assert cross_val_score(TransportClassifier(), X, y, **folds).mean() < 0.8
    with warnings.catch_warnings(action="error"):
        model = TransportClassifier(adapt_on_predict=True)
        scores = cross_val_score(model, X, y, params={"sample_domain": who}, **folds)
        assert scores.min() > 0.95
        search = GridSearchCV(model, {"refits": [0, 1]}, cv=folds["cv"], scoring="neg_log_loss")
        assert search.fit(X, y, groups=who, sample_domain=who).best_score_ > -0.2
        assert not search.best_estimator_.adapted_
        with sklearn.config_context(enable_metadata_routing=True):
            routed = {"groups": who, "sample_domain": who}
            found = cross_val_score(TransportClassifier(), X, y, cv=folds["cv"], params=routed)
        np.testing.assert_array_equal(found, scores)
        TransportClassifier().fit(X, y).score(X, y)  # a baseline, asked for by hand


def test_named_domains_equal_numbered_ones(cohort):
    X, y, who = cohort
    numbers = np.repeat([1, -1, 2], 40)
    wanted = TransportClassifier().fit(X, y, numbers).predict_proba(X, numbers)
    for ids, target in (who, "bob"), (pd.Series(who, dtype="category"), "bob"), (numbers + 1, 0):
        model = TransportClassifier(target_domain=target).fit(X, y, ids)
        np.testing.assert_allclose(model.predict_proba(X, ids), wanted)
    with pytest.raises(ValueError, match=r"names \['Bob'\].*'bob'"):
        TransportClassifier(target_domain="Bob").fit(X, y, who)


@pytest.mark.parametrize(
    "classifier", [None, MDM(), make_pipeline(TangentSpace(), LogisticRegression())]
)
def test_pyriemanns_labels_splitter_and_classifiers(cohort, classifier):
    X, encoded = encode_domains(*cohort)
    model = TransportClassifier(classifier=classifier, target_domain="cy")
    folds = list(TLSplitter("cy", KFold(2)).split(X, encoded))
    assert cross_val_score(model, X, encoded, cv=folds, error_score="raise").min() > 0.94
    assert list(model.fit(X, encoded).classes_) == ["0", "1"]
    with pytest.raises(ValueError, match="target_domain='cy'"):
        TransportClassifier().fit(X, encoded)


def test_classes_may_hold_a_slash(cohort):
    X, y, _ = cohort
    names = np.array(["imagery/left", "imagery/right"])
    assert list(TransportClassifier().fit(X, names[y]).classes_) == list(names)


@pytest.mark.parametrize("mask", [-1, -100, "?", None, np.nan])
def test_a_source_of_placeholders_is_refused(cohort, mask):
    X, y, who = cohort
    with pytest.raises(ValueError, match="sample_domain"):
        TransportClassifier().fit(X, [*y[:80], *[mask] * 40], who)


@pytest.mark.parametrize("classifier", [None, KNeighborsClassifier()])
def test_target_labels_train_only_when_they_are_said_to_be_real(blobs, classifier):
    Xs, ys, _, _ = blobs
    rng, yt = np.random.default_rng(1), np.arange(300) % 3
    Xt = Xs[rng.integers(15, size=300) * 3 + yt] + rng.normal(size=(300, 5))
    yt = (yt + 1) % 3  # no method without labels could know this
    some = np.where(np.arange(300) < 150, yt, -1)
    X, y, domain = np.r_[Xs, Xt], np.r_[ys, some], np.repeat([1, -1], [45, 300])
    model = TransportClassifier(classifier=classifier)
    assert model.fit(X, y, domain).score(Xt[150:], yt[150:]) < 0.1
    for fitted in (
        lambda: model.adapt(Xt, some),
        lambda: model.adapt(Xt, np.where(some < 0, np.nan, some)),
        lambda: model.fit(Xs, ys, X_target_labeled=Xt[:150], y_target_labeled=yt[:150]),
        lambda: model.set_params(use_target_labels=True).fit(X, y, domain),
    ):
        assert fitted().score(Xt[150:], yt[150:]) > 0.7
    with pytest.raises(ValueError, match="has the label 7"):
        model.adapt(Xt, np.full(300, 7))


@pytest.mark.parametrize("transport", [None, ot.da.EMDTransport()])
@pytest.mark.parametrize("classifier", [None, KNeighborsClassifier()])
def test_rows_that_weigh_little_count_for_little(blobs, transport, classifier):
    Xs, ys, Xt, yt = blobs
    X, y = np.r_[Xs, Xs + 0.01, Xs - 0.01], np.r_[ys, (ys + 1) % 3, (ys + 1) % 3]
    model = TransportClassifier(transport, classifier)
    assert model.fit(X, y).adapt(Xt).score(Xt, yt) < 0.5
    weights = np.repeat([1, 0.01, 0], 45)
    assert model.fit(X, y, sample_weight=weights).adapt(Xt).score(Xt, yt) > 0.9


@pytest.mark.parametrize("block_size", [None, 20])
def test_a_transport_gives_each_sample_its_weight(blobs, block_size):
    Xs, ys, Xt, _ = blobs
    weights = np.array([0, 1, 3.0])[ys]
    transport = DiffusionTransport(block_size=block_size).fit(Xs, ys, Xt, sample_weight=weights)
    np.testing.assert_allclose(transport.coupling_.sum(1), weights / weights.sum(), atol=1e-3)


@pytest.mark.parametrize("estimator", [TransportClassifier, TransportRegressor])
@pytest.mark.parametrize(
    "names", [[*"abcde"], range(5), [0, "b", 2.5, "d", 4], [("x", k) for k in range(5)]]
)
def test_reordered_columns_are_refused_whatever_their_names(blobs, estimator, names):
    Xs, ys, Xt, _ = blobs
    source, target = (pd.DataFrame(X, columns=list(names)) for X in (Xs, Xt))
    model = estimator().fit(source, ys).adapt(target)
    for use in model.adapt, model.predict, lambda X: model.fit(source, ys, X_target_unlabeled=X):
        with pytest.raises(ValueError, match="order"):
            use(target.iloc[:, ::-1])


@pytest.mark.parametrize("mode", ["unlabeled_50p", "labeled_50p"])
@pytest.mark.parametrize("inputs", [None, ["X_target_unlabeled", "X_target_labeled"]])
@pytest.mark.filterwarnings("ignore:.*holds epochs", "ignore:Creating a dataset")
def test_moabbs_evaluation_adapts_in_every_fold(tmp_path, monkeypatch, mode, inputs):
    for name in ("_MNE_FAKE_HOME_DIR", "MNE_DATA"):
        monkeypatch.setenv(name, str(tmp_path))
    from moabb.datasets.fake import FakeDataset
    from moabb.evaluations import CrossSubjectEvaluation
    from moabb.paradigms import LeftRightImagery

    folds = []

    def note(model, X, y):
        folds.append((model[-1].adapted_, len(model[-1].transports_)))
        return model.score(X, y)

    class Paradigm(LeftRightImagery):
        scoring = staticmethod(note)

    data = FakeDataset(["left_hand", "right_hand"], n_subjects=3, n_sessions=1, n_runs=1, seed=1)
    pipeline = make_pipeline(Covariances("oas"), TransportClassifier(), transform_input=inputs)
    CrossSubjectEvaluation(
        paradigm=Paradigm(), datasets=[data], hdf5_path=tmp_path, cs_mode=f"train_and_target_{mode}"
    ).process({"ours": pipeline})
    assert folds == [(True, 2)] * 3  # a plan from each of the other two subjects


@pytest.mark.parametrize("kind", ["scm", "oas"])
def test_epochs_that_a_pipeline_left_raw_are_treated_as_the_sources_were(subject, kind):
    (source, ys), (target, _) = subject(0), subject(1)
    source[:, -1] *= 1e-3
    target[:, -1] *= 1e-3
    Cs, Ct = (Covariances(kind).transform(epochs) for epochs in (source, target))
    with pytest.warns(UserWarning, match="transform_input"):
        model = TransportClassifier().fit(Cs, ys, X_target_unlabeled=target)
    wanted = TransportClassifier().fit(Cs, ys).adapt(Ct)
    np.testing.assert_allclose(model.predict_proba(Ct), wanted.predict_proba(Ct))
    with pytest.raises(ValueError, match="transform_input"):
        TransportClassifier().fit(Cs[:, 0], ys, X_target_unlabeled=target)
