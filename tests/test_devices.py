"""The solver that runs on a GPU, here on the CPU beside the compiled one; and tensors that live on another device."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import random_rows
from test_project import awkward_problem, by_daqp, double

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers.solver import device


def solved(in_torch, *arrays):
    inputs = [double(array) for array in arrays]
    with patch.object(device, "is_worthwhile", return_value=in_torch):
        result = sw.project(*inputs[:3], low=inputs[3], high=inputs[4])
    assert isinstance(result.solution.actions, torch.Tensor) == in_torch
    return result, torch.autograd.grad(result.action, inputs, (7 * inputs[0].detach()).sin())


@pytest.mark.parametrize(("m", "k", "shift"), [(1, 3, 0), (2, 8, 0), (2, 8, -0.4), (3, 6, -0.4), (7, 30, 0)])
@pytest.mark.parametrize("shared", [False, True])
def test_answers_statuses_and_gradients_are_the_compiled_solvers(m, k, shift, shared):
    action, A, b = random_rows(500, m, k)
    problem = action, A[0] if shared else A, (b[0] if shared else b) + shift, -np.ones(m), 1.0
    (found, gradients), (expected, expected_gradients) = solved(True, *problem), solved(False, *problem)
    assert torch.equal(found.status, expected.status)
    assert (Status.RELAXED in expected.status.tolist()) == (shift < 0)
    torch.testing.assert_close((found.action, found.residual), (expected.action, expected.residual), atol=1e-9, rtol=0)
    if shift == 0:  # at a conflict the answer is a degenerate corner, whose gradient is not unique
        torch.testing.assert_close(gradients, expected_gradients)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.booleans())
def test_degenerate_and_badly_scaled_rows(seed, feasible):
    action, A, b, scale = awkward_problem(seed, feasible)
    rows, offsets = np.vstack([A * scale[:, None], 0 * A[0], A[0]]), np.r_[b * scale, 0, np.inf]
    (found, gradients), (expected, _) = (solved(each, action, rows, offsets, -1.0, 1.0) for each in (True, False))
    assert found.status == expected.status
    assert all(gradient.isfinite().all() for gradient in gradients)
    if feasible:
        np.testing.assert_allclose(found.action.detach(), by_daqp(action, A, b), atol=1e-8)
    lengths = np.maximum(np.linalg.norm(A, axis=1), 1e-9)
    worst = [max((A @ result.action.detach().numpy() - b) / lengths) for result in (found, expected)]
    assert max(worst[0], 0) == pytest.approx(max(worst[1], 0), abs=1e-7)


def test_each_stage_is_one_graph_for_torchs_compiler():
    def whole(function):
        return torch.compile(function, backend="eager", fullgraph=True)

    problem = *random_rows(50, 2, 3), -np.ones(2), 1.0
    with patch.object(device, "_fuser", return_value=whole), patch.object(device, "PIVOTS_PER_CALL", 1):
        found, gradients = solved(True, *problem)
    expected, expected_gradients = solved(False, *problem)
    torch.testing.assert_close((found.action, gradients), (expected.action, expected_gradients))


def test_tensors_on_another_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("on_a_device.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
