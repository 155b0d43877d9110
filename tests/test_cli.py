import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import safe_wrappers as sw
from safe_wrappers.cli import main
from safe_wrappers.training.run import Run

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored" / "format-1"
QUICK = ["--steps", "4096", "--eval-episodes", "2", "--dt", "0.5"]


def train(folder, *flags):
    assert main(["train", "--out", str(folder), *flags]) == 0
    return json.loads((folder / "evaluation.json").read_text())


def weights(folder):
    return torch.nn.utils.parameters_to_vector(PPO.load(folder / "model.zip").policy.parameters())


@pytest.mark.parametrize("env", ["point-mass", "unicycle"])
def test_the_main_job_learns_with_no_violation_and_leaves_its_results(env, tmp_path, capsys):
    results = train(
        tmp_path, "--env", env, "--steps", "300000", "--eval-episodes", "50", "--checkpoint-every", "200000"
    )
    assert results["success_rate"] >= 0.9
    assert results["violations"] == results["training_violations"] == 0
    assert "violations=0" in capsys.readouterr().err
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    assert Image.open(tmp_path / "rollout.gif").n_frames > 50
    assert Image.open(tmp_path / "training.png").width > 500
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]
    assert {"safety/violations", "safety/interventions", "status/backup", "train/correction_loss"} <= set(tags)


def test_without_a_filter_ppo_crashes_often(tmp_path):
    assert train(tmp_path, "--filter", "none", "--steps", "20000", "--eval-episodes", "2")["training_violations"] > 100


@pytest.mark.parametrize(
    "flags",
    ["--algo a2c --filter scaled", "--algo sac", "--algo td3 --penalty 0.1", "--filter reciprocal --filter-in wrapper"],
)
def test_each_algorithm_trains_and_resumes_safely(flags, tmp_path):
    train(tmp_path, *QUICK, *flags.split(), "--steps", "2200")
    results = train(tmp_path, "--resume", "--steps", "4200")
    assert results["training_steps"] >= 4200
    assert results["violations"] == results["training_violations"] == 0


def test_a_seed_reproduces_its_run(tmp_path):
    for name, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        train(tmp_path / name, *QUICK, "--seed", seed)
    assert torch.equal(weights(tmp_path / "a"), weights(tmp_path / "b"))
    assert not torch.equal(weights(tmp_path / "a"), weights(tmp_path / "c"))


def test_ctrl_c_leaves_a_run_that_resumes(tmp_path):
    command = [
        sys.executable,
        ROOT / "train.py",
        "--out",
        tmp_path,
        "--checkpoint-every",
        "4096",
        "--eval-episodes",
        "2",
    ]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not list(tmp_path.glob("checkpoints/*")):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "--resume" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 130
    done = PPO.load(tmp_path / "model.zip").num_timesteps
    assert train(tmp_path, "--resume", "--steps", str(done + 1))["training_steps"] == done + 4096


@pytest.mark.parametrize("flags", ["", "--model learned --filter-in wrapper"])
def test_a_run_that_died_before_its_first_save_resumes_as_if_it_had_not(flags, tmp_path, monkeypatch, capsys):
    died, whole = tmp_path / "died", tmp_path / "whole"
    flags = ["--steps", "64", "--eval-episodes", "1", "--seed", "3", *flags.split()]
    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            train(died, *flags)
    assert main(["eval", str(died)]) == 1
    assert capsys.readouterr().err.splitlines()[-1].endswith(f"--resume {died}")
    (died / "dynamics.json").unlink(missing_ok=True)
    assert train(died, "--resume", "--eval-episodes", "2") == train(whole, *flags, "--eval-episodes", "2")
    assert torch.equal(weights(died), weights(whole))
    assert Run.open(died).settings == Run.open(whole).settings
    assert {path.name for path in died.iterdir()} == {path.name for path in whole.iterdir()}


def test_eval_prints_one_json_object_and_can_switch_the_filter_off():
    def evaluate(*flags):
        command = [sys.executable, ROOT / "eval.py", STORED, "--episodes", "40", "--json", *flags]
        return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    filtered, bare = evaluate(), evaluate("--filter", "none")
    assert filtered["violations"] == 0 < bare["violations"]
    assert filtered["success_rate"] >= 0.9


def test_eval_renders(tmp_path):
    command = [sys.executable, ROOT / "eval.py", STORED, "--episodes", "1", "--json", "--render", tmp_path / "a b.gif"]
    length = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["mean_length"]
    assert Image.open(tmp_path / "a b.gif").n_frames == length
    assert main(["eval", str(STORED), "--episodes", "1", "--render"]) == 0


def test_a_stored_run_of_format_1_opens_whole(tmp_path):
    env, model = sw.ObserveState(gym.make("SafeWrappers/PointMass-v0")), PPO.load(STORED / "model.zip")
    (observation, info), done = env.reset(seed=0), False
    while not done:
        observation, _, *ends, info = env.step(model.predict(observation, deterministic=True)[0])
        done = any(ends)
    assert info["is_success"]
    folder = shutil.copytree(STORED, tmp_path / "run")
    results = train(folder, "--resume", "--steps", str(model.num_timesteps + 1), "--eval-episodes", "10")
    assert results["success_rate"] >= 0.9


def rewrite(old, new):
    return lambda folder: (folder / "settings.json").write_text(
        (folder / "settings.json").read_text().replace(old, new)
    )


def keep_only_a_checkpoint(folder):
    (folder / "checkpoints").mkdir()
    (folder / "model.zip").rename(folder / "checkpoints/4096.zip")


@pytest.mark.parametrize(
    ("command", "damage", "message"),
    [
        ("eval {}", shutil.rmtree, "is not a run"),
        ("eval {}", rewrite('"format_version": 1', '"format_version": 2'), "Upgrade"),
        ("eval {}", rewrite("{", ""), "settings.json is missing or damaged"),
        ("eval {}", rewrite('"dt": 0.1,', ""), "dt"),
        ("eval {}", rewrite('"guard": true', '"guard": null'), "--guard must be"),
        ("eval {}", rewrite("ppo", "dqn"), "--algo must be"),
        ("eval {}", lambda folder: (folder / "model.zip").write_bytes(b"PK"), "checkpoints/"),
        ("eval {}", lambda folder: (folder / "model.zip").unlink(), "model.zip is missing"),
        ("eval {} --episodes 0", None, "--episodes"),
        ("eval {} --render {}/no/such.gif", None, "such.gif"),
        ("train --out {}", None, "never overwritten"),
        ("train --resume {} --env unicycle", None, "cannot change"),
        ("train --resume {}", keep_only_a_checkpoint, "Copy the latest file in checkpoints/"),
        ("train --resume", None, "Name one run"),
        ("train --algo sac --filter-in policy", None, "--filter-in wrapper"),
        ("train --steps -5", None, "--steps must be"),
        ("train --dt nan", None, "--dt must be"),
    ],
)
def test_a_problem_gets_one_line_and_loses_nothing(command, damage, message, tmp_path, capsys):
    folder = shutil.copytree(STORED, tmp_path / "run")
    if damage:
        damage(folder)
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    assert main([word.format(folder) for word in command.split()]) == 1
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert message in line
    assert output.out == ""
    assert before == {path: path.read_bytes() for path in folder.glob("*.*")}
