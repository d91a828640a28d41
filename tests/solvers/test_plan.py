"""The solvers' result."""

import pickle
from dataclasses import replace

import pytest
import torch

from diffot_lightning.solvers import Plan


def test_numbers_given_as_tensors_are_read_as_plain_ones():
    plan = Plan(torch.eye(2), *map(torch.tensor, (0.5, True, 7, 0.25)))
    for copy in (plan, pickle.loads(pickle.dumps(plan)), replace(plan, matrix=None)):
        read = [copy.mass, copy.converged, copy.iterations, copy.residual]
        assert read == [0.5, True, 7, 0.25]
        assert list(map(type, read)) == [float, bool, int, float]
    assert replace(plan, mass=2.0).mass == 2


def test_replacing_a_field_reads_no_other():
    unreadable = torch.empty((), device="meta")
    plan = replace(Plan(torch.eye(2), unreadable, False, unreadable, 0.0), converged=True)
    assert plan.converged
    assert plan.unread["mass"] is unreadable


def test_a_plan_needs_all_its_numbers():
    with pytest.raises(TypeError, match="iterations, residual"):
        Plan(torch.eye(2), 1.0, True)
