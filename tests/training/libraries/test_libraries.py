"""The callback, with no hints, on modules that were not written for it."""

import pytest

from tests.training.libraries import audio, graphs, hugging_face, recipes, vision
from tests.training.libraries.checks import CHECKS

TRIALS = audio.TRIALS | graphs.TRIALS | hugging_face.TRIALS | recipes.TRIALS | vision.TRIALS


@pytest.mark.filterwarnings("ignore:DiffusionOT never engaged")
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", TRIALS)
def test_an_unedited_module(name, check):
    check(TRIALS[name])
