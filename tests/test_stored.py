"""Runs that release 0.1.0 saved still open, act and resume. The actions were recorded with that release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

from safe_wrappers.cli import main
from safe_wrappers.sb3 import SwarmPPO

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(("name", "algorithm"), [("swarm-1", SwarmPPO), ("loss-1", PPO)])
@pytest.mark.filterwarnings("ignore:The environment has no filter")
def test_a_stored_run_gives_the_same_actions_and_resumes(name, algorithm, tmp_path):
    model, recorded = algorithm.load(STORED / name / "model.zip"), np.load(STORED / name / "actions.npz")
    actions, _ = model.predict({key: recorded[key] for key in ("obs", "state")}, deterministic=True)
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-4)
    folder, steps = shutil.copytree(STORED / name, tmp_path / "run"), model.num_timesteps
    assert main(["train", "--resume", str(folder), "--steps", str(steps + 1), "--eval-episodes", "1"]) == 0
    assert json.loads((folder / "settings.json").read_text())["steps"] == steps + 1
    assert algorithm.load(folder / "model.zip").num_timesteps > steps
