import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from diffot_lightning.replication import results
from diffot_lightning.replication.chapters import office31, office_home, visda
from diffot_lightning.replication.claims import Verdict
from diffot_lightning.replication.protocols import images as image_protocol
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.images import Schedule
from diffot_lightning.replication.protocols.networks import PlainClassifier

VISDA = "aeroplane bicycle bus car horse knife motorcycle person plant skateboard train truck"
SMALL = {"seeds": 1, "steps": 2, "crop": 32, "pretrained": False}


@pytest.fixture(autouse=True)
def output(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))


def write(folder, classes, suffix):
    rng, lines = np.random.default_rng(0), []
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(
            folder / name / f"1.{suffix}"
        )
        lines.append(f"{name}/1.{suffix} {label}\n")
    return "".join(lines)


@pytest.fixture
def resnets(monkeypatch):
    """Each real ResNet that a run builds, with its first layer's weights at the start."""
    built, build = [], networks.resnet

    def remember(depth, pretrained):
        network = build(depth, pretrained)
        built.append((network, network.conv1.weight.detach().clone()))
        return network

    monkeypatch.setattr(networks, "resnet", remember)
    return built


def test_visda_fine_tunes_resnet50_in_two_stages_from_the_official_layout(tmp_path, resnets):
    for split, suffix in (("train", "png"), ("validation", "jpg")):
        folder = tmp_path / "visda2017" / split
        lines = write(folder, VISDA.split(), suffix)
        (folder / "image_list.txt").write_text(lines)
    write(tmp_path / "visda2017/test", ["trunk01"], "jpg")
    settings = {"batch_size": 6}
    runs = visda.run("paper", data=tmp_path, methods="diffusion", settings=settings, **SMALL)

    [row], [(network, before)] = runs.to_dict("records"), resnets
    assert (runs.attrs["data"], row["task"]) == ("VisDA", "T-V")
    assert row["accuracy"] == pytest.approx(np.mean(row["per_class"]), abs=0.01)
    assert not torch.equal(network.conv1.weight.cpu(), before)
    assert network.bn1.num_batches_tracked == 2 * 2 * 2  # steps, domains, stages
    figure = visda.plot_embeddings(runs, "VisDA")
    assert [line.get_label() for line in figure.axes[0].lines] == VISDA.split()


def test_office_home_fine_tunes_resnet50_through_the_callback(tmp_path, resnets):
    for domain in ("Art", "Clipart", "Product", "Real World"):
        write(tmp_path / "OfficeHomeDataset_10072016" / domain, ["Alarm_Clock", "Bed"], "jpg")
    runs = office_home.run("paper", data=tmp_path, tasks="R-A", methods="diffusion", **SMALL)
    [(network, before)] = resnets
    assert not torch.equal(network.conv1.weight.cpu(), before)
    assert network.bn1.num_batches_tracked == 2 * 2
    assert "stand-in" in runs.attrs["data"]  # two classes are not Office-Home, whatever the name


def test_office31_fine_tunes_resnet18_from_its_archive(tmp_path, resnets):
    for domain in ("amazon", "dslr", "webcam"):
        write(tmp_path / "packed/office31" / domain / "images", ["bike", "mug"], "jpg")
    archive = tmp_path / office31.ARCHIVE
    shutil.make_archive(archive.with_suffix(""), "zip", tmp_path / "packed")
    options = {"steps": 2, "pretrained": False, "settings": {"batch_size": 4}}
    runs = office31.run("cpu", data=tmp_path, methods="diffusion", **options)
    [(network, before)] = resnets
    assert (runs["task"].item(), network.num_features) == ("A-W", 512)
    assert not torch.equal(network.conv1.weight, before)


def test_a_frozen_backbone_reads_each_folder_once(tmp_path, resnets):
    for domain in ("day", "night"):
        write(tmp_path / "mine" / domain, ["cat", "dog"], "png")
    options = SMALL | {"dataset": tmp_path / "mine", "precision": "32-true"}
    runs = office_home.run("cpu", methods="m-pot", **options)
    office_home.run("cpu", methods="jumbot", **options)
    assert runs["task"].tolist() == ["D-N", "N-D"]
    assert len(resnets) == 2


def test_adaptation_helps_on_the_simulated_stand_in():
    runs = office_home.run(methods="source-only,diffusion").set_index("method")["accuracy"]
    assert runs["diffusion"] > runs["source-only"] + 3


@pytest.mark.parametrize(("profile", "missing"), [("paper", "visda2017"), ("cpu", "office31")])
def test_missing_data_is_an_error_and_never_a_stand_in(tmp_path, profile, missing):
    with pytest.raises(FileNotFoundError, match=f"{missing}.* does not exist. Put"):
        visda.run(profile, data=tmp_path)


@pytest.mark.parametrize(
    ("benchmark", "method", "classes", "expected"),
    [
        ("office-home", "diffusion", 65, (195, 1, 4000)),
        ("office-home", "m-pot", 65, (65, 2, 10_000)),
        ("office-home", "label-control", 31, (93, 1, 4000)),
        ("visda", "euclidean-control", 12, (72, 2, 10_000)),
        ("visda", "one-stage-control", 12, (72, 1, 10_000)),
    ],
)
def test_batches_stages_and_steps_are_the_papers(benchmark, method, classes, expected):
    schedule = Schedule(benchmark, frozen=False)
    plan = schedule.recipe(method, classes)
    assert (plan.batch_size, plan.stages, schedule.steps_of(method)) == expected


def test_crops_vote_by_their_softmax_and_not_their_logits():
    crops = torch.tensor([[[100.0, 0], [0, 3], [0, 3]]])
    model = PlainClassifier(torch.nn.Identity(), torch.nn.Identity(), None)
    assert image_protocol.predict(model, DataLoader(crops))[1].tolist() == [1]


def test_the_quoted_tables_agree_with_their_own_averages():
    for *tasks, average in office_home.TABLE_2.values():
        assert np.mean(tasks) == pytest.approx(average, abs=0.06)
    for name, seeds in office_home.TABLE_7.items():
        assert np.mean(seeds) == pytest.approx(office_home.TABLE_2[name][-1], abs=0.01)


def test_only_all_twelve_real_tasks_give_a_verdict(monkeypatch):
    assert {claim.verdict for claim in office_home.claims() + visda.claims()} == {Verdict.NOT_RUN}
    runs = pd.DataFrame(
        {"seed": 0, "task": task, "method": method, "accuracy": accuracy}
        for method in ("jumbot", "m-pot", "diffusion")
        for task, accuracy in zip(
            office_home.TASKS, office_home.TABLE_2[office_home.METHODS[method]], strict=False
        )
    )
    settings = {"steps": 0, "pretrained": True, "crop": 224, "settings": {}, "precision": "32-true"}
    monkeypatch.setattr(results, "recorded_settings", lambda name: settings)
    monkeypatch.setattr(results, "recorded", lambda name: runs)
    assert {claim.verdict for claim in office_home.claims()} == {Verdict.WITH_DEVIATIONS}
    assert office_home.comparison().loc[("Ours", "Diffusion"), "Mean"] == pytest.approx(
        72.43, abs=0.01
    )
    monkeypatch.setattr(results, "recorded", lambda name: runs[runs["task"] != "A-C"])
    assert {claim.verdict for claim in office_home.claims()} == {Verdict.NOT_RUN}
