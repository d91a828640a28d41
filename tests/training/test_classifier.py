import copy

import ot
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import AlignmentLoss, BalancedSampler, DiffusionOT
from diffot_lightning.geometry import EuclideanCost
from diffot_lightning.training.classifier import AlignedClassifier

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def trainer(steps, **options):
    return Trainer(
        accelerator="cpu", max_steps=steps, enable_model_summary=False, **QUIET, **options
    )


def problem(rows, *middle, dtype=torch.float64):
    torch.manual_seed(0)
    labels = torch.arange(rows) % 3
    centres = 2 * torch.randn(3, 5, dtype=dtype)
    source = centres[labels] + torch.randn(rows, 5, dtype=dtype)
    target = centres[labels] + torch.randn(rows, 5, dtype=dtype) + 1
    backbone = nn.Sequential(nn.Linear(5, 16), *middle, nn.Tanh(), nn.Linear(16, 4)).to(dtype)
    return source, labels, target, backbone, nn.Linear(4, 3).to(dtype)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_two_stages_equal_the_published_loop():
    source, labels, target, backbone, head = problem(24)
    reference = nn.Sequential(copy.deepcopy(backbone), copy.deepcopy(head))
    features, optimizer = reference[0], sgd(reference)

    def prices(rows, columns):
        distances = (features(source[rows])[:, None] - features(target[columns])).square().sum(2)
        return 0.01 * distances - reference(target[columns]).log_softmax(1)[:, labels[rows]].T

    everyone, uniform = torch.arange(24), ot.unif(24)
    for _ in range(3):
        cost = prices(everyone, everyone).detach().numpy()
        plan = torch.tensor(ot.partial.partial_wasserstein(uniform, uniform, cost, m=0.5))
        optimizer.zero_grad()
        for block in everyone.split(12):
            mass, partners = plan[block].max(1)
            own = cross_entropy(reference(source[block]), labels[block])
            ((own + mass @ prices(block, partners).diag()) / 2).backward()
        optimizer.step()

    loss = AlignmentLoss.from_preset("diffusion-pot/visda", cost=EuclideanCost())
    model = AlignedClassifier(
        backbone, head, TensorDataset(target), loss=loss, stages=2, optimizer=sgd
    )
    trainer(3).fit(model, DataLoader(TensorDataset(source, labels), 24))
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


def test_two_ranks_end_on_the_weights_of_one_process(monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)  # only the ranks would reseed from it

    def fit(devices, **options):
        source, labels, target, backbone, head = problem(96)
        model = AlignedClassifier(
            backbone, head, TensorDataset(target), loss="diffusion-pot/visda", optimizer=sgd
        )
        size = 24 // devices
        rows = DataLoader(
            TensorDataset(source, labels), size, sampler=BalancedSampler(labels, size)
        )
        assert model.stages == 2
        trainer(6, devices=devices, **options).fit(model, rows)
        return list(model.parameters())

    torch.testing.assert_close(fit(2, strategy="ddp_fork"), fit(1), atol=1e-9, rtol=0)


@pytest.mark.parametrize("forward", ["separate", "auto"])
def test_the_block_and_not_the_batch_sets_the_activation_memory(forward):
    def peak(rows, stages):
        source, labels, target, _, head = problem(rows, dtype=torch.float32)
        wide = [nn.Linear(5, 8192), *(nn.Tanh() for _ in range(12)), nn.BatchNorm1d(8192)]
        backbone = nn.Sequential(*wide, nn.Linear(8192, 4))
        options = {"loss": "jumbot/visda", "stages": stages, "forward": forward, "optimizer": sgd}
        model = AlignedClassifier(backbone, head, TensorDataset(target), **options)
        profiler = torch.autograd.profiler.profile(profile_memory=True)

        class SecondStep(Callback):
            def on_train_batch_end(self, trainer, *_):
                profiler.__enter__() if trainer.global_step == 1 else profiler.__exit__(*[None] * 3)

        trainer(2, callbacks=SecondStep()).fit(
            model, DataLoader(TensorDataset(source, labels), rows)
        )
        events = [e for e in profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in events]).cumsum(0).max()

    one_block = peak(30, stages=1)
    assert peak(120, stages=4) < 1.2 * one_block
    assert peak(120, stages=1) > 3 * one_block


@pytest.mark.parametrize("stages", [1, 2])
def test_with_no_settings_it_classifies_both_domains_through_batch_norm(stages, tmp_path):
    source, labels, target, backbone, head = problem(96, nn.BatchNorm1d(16), dtype=torch.float32)
    target = target + 2
    model = AlignedClassifier(
        backbone, head, TensorDataset(target), stages=stages, learning_rate=0.01
    )
    fitted = trainer(120)
    fitted.fit(model, DataLoader(TensorDataset(source, labels), 48, shuffle=True))
    fitted.save_checkpoint(tmp_path / "model.ckpt")

    *_, backbone, head = problem(96, nn.BatchNorm1d(16), dtype=torch.float32)
    loaded = AlignedClassifier.load_from_checkpoint(
        tmp_path / "model.ckpt", backbone=backbone, head=head
    )
    for inputs in (source, target):
        [scores] = fitted.test(model, DataLoader(TensorDataset(inputs, labels), 40), verbose=False)
        probabilities = torch.cat(trainer(0).predict(loaded, DataLoader(inputs, 40)))
        accuracy = (probabilities.argmax(1) == labels).float().mean().item()
        assert scores["test_accuracy"] == pytest.approx(accuracy)
        assert accuracy > 0.9


def test_settings_that_would_be_ignored_are_errors():
    source, labels, target, backbone, head = problem(12)
    with pytest.raises(ValueError, match="target="):
        AlignedClassifier(backbone, head, loss="jumbot/visda")
    with pytest.raises(ValueError, match="stages"):
        AlignedClassifier(backbone, head, TensorDataset(target), stages=0)
    model = AlignedClassifier(backbone, head, TensorDataset(target))
    with pytest.raises(ValueError, match="already has a DiffusionOT"):
        trainer(1, callbacks=DiffusionOT(TensorDataset(target))).fit(
            model, DataLoader(TensorDataset(source, labels), 12)
        )
