"""Exported policies, run by onnxruntime and compared with the filter in Python, whose solver is another one."""

import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
import zoo
from onnx import helper
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import FlattenExtractor
from swarms import apart, point_mass
from toys import Line, double_integrator, integrator

import safe_wrappers as sw
from safe_wrappers import Status
from safe_wrappers._runtime.compiler import traced
from safe_wrappers.cli import main
from safe_wrappers.export import export_onnx
from safe_wrappers.export.filter import filtered
from safe_wrappers.export.formulas import evaluate
from safe_wrappers.export.graph import DOUBLE, Graph, Value
from safe_wrappers.sb3 import SafePolicy

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored/format-1"

pytestmark = pytest.mark.filterwarnings("ignore::safe_wrappers.UnsafeStateWarning")


def session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(source, options)


def run(build, *tables):
    """The graph that a function builds, on float64 tables."""
    graph, names = Graph(), [f"input{i}" for i in range(len(tables))]
    results = [value.name for value in build(*(Value(graph, name) for name in names))]
    ends = ([helper.make_tensor_value_info(name, DOUBLE, [None, None]) for name in each] for each in (names, results))
    whole = helper.make_graph(graph.nodes, "test", *ends, [*graph.constants.values()])
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return session(model.SerializeToString()).run(None, dict(zip(names, tables, strict=True)))


def test_every_operation_has_torchs_values():
    def formula(row):
        x, y = row
        names = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf exp expm1 log log1p sqrt floor ceil"
        singles = [getattr(torch, name)(x) for name in (*names.split(), "sign", "abs", "reciprocal", "round", "isnan")]
        names = "atan2 hypot fmod remainder minimum maximum lt le eq ne logical_and logical_or"
        doubles = [getattr(torch, name)(*pair) for name in names.split() for pair in ((x, y), (x, torch.tensor(-2.0)))]
        rest = [
            torch.where(x > y, x, 3.0),
            x.abs() ** y,
            2**x,
            torch.atan2(torch.tensor(-1.0), x),
            torch.tensor(7.0),
            y,
        ]
        return torch.stack([each.double() for each in (*singles, *doubles, *rest)])

    edges = [[0, 0], [0, -1], [1, 0], [-1, 0], [1, 1], [np.nan, 1], [1, np.nan], [9, -2]]
    table = np.vstack([edges, np.random.default_rng(0).normal(size=(200, 2)) * [1.5, 3]])
    (found,) = run(lambda rows: [evaluate(traced(formula, 2), rows)], table)
    np.testing.assert_allclose(found, [formula(row).numpy() for row in torch.from_numpy(table)], rtol=1e-12, atol=1e-14)


def room(x):
    return torch.cat([x[:2].norm()[None] - 1, 4 - x[:2], 4 + x[:2]])


ROOM = [-4, -4, -2, -2], [4, 4, 2, 2]
FILTERS = {
    **{
        name: (lambda name=name: sw.DYSFilter(zoo.system(name)), zoo.CASES[name].starts)
        for name in ("arm", "car", "patrol", "jerk", "glider", "bollard")
    },
    "scaled": (lambda: sw.ScaledFilter(point_mass(h0=room)), ROOM),
    "sidestep, learned gains": (lambda: sw.DYSFilter(point_mass(h0=room), sidestep=3, learnable=True), ROOM),
    "disturbed": (lambda: sw.DYSFilter(point_mass(h0=room, disturbance=0.01)), ROOM),
    "unbounded": (lambda: sw.DYSFilter(point_mass(h0=room).replace(high=np.inf)), ROOM),
    "LQR": (lambda: sw.DYSFilter(zoo.system("pendulum").replace(equilibrium=[0, 0])), zoo.CASES["pendulum"].starts),
    "listed actions": (
        lambda: sw.DYSFilter(double_integrator(lambda x: 1 - x[0], low=None, high=None, actions=[1, -1, 0, 0.5, 0])),
        ([-1, -1], [1, 1.5]),
    ),
}


@pytest.mark.parametrize("name", FILTERS)
def test_the_graph_decides_as_the_filter_does(name):
    flt, starts, random = FILTERS[name][0](), FILTERS[name][1], np.random.default_rng(0)
    states = random.uniform(*starts, (1500, flt.system.state_dim))
    recoverable = flt.certifies(states)
    states = np.vstack([states[recoverable], states[~recoverable][:10]])
    actions = 2 * random.normal(size=(len(states), flt.system.action_dim))
    expected, (action, status) = flt(states, actions), run(lambda *inputs: filtered(flt, *inputs), states, actions)
    assert status[:, 0].tolist() == expected.status.tolist()
    assert {Status.CORRECTED, Status.UNSAFE} <= set(expected.status)
    np.testing.assert_allclose(action, expected.action, atol=1e-7)


def test_a_run_is_exported_and_agrees_with_predict_where_the_filter_acts(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    assert main(["export", str(folder)]) == 0
    assert str(ROOT).encode() not in (folder / "policy.onnx").read_bytes()
    model, exported = PPO.load(folder / "model.zip"), session(folder / "policy.onnx")
    envs, random = gym.make_vec("SafeWrappers/PointMass-v0", 20_000), np.random.default_rng(0)
    states = envs.reset(seed=0)[1]["state"]
    states[:, :4] = random.uniform([-3, -3, -1.5, -1.5], [3, 3, 1.5, 1.5], (len(states), 4))
    seen = {"obs": envs.reset(options={"state": states})[0], "state": states}
    acts = model.policy.filter.certifies(states)
    acts[acts] = model.policy.filter(states[acts], model.policy.propose(seen)[acts]).status != Status.UNCHANGED
    seen = {key: values[acts] for key, values in seen.items()}
    action, status = exported.run(["action", "status"], seen)
    assert acts.sum() > 1000
    assert (np.abs(action - model.predict(seen, deterministic=True)[0]).max(axis=1) <= 1e-5).mean() >= 0.999
    assert (action.dtype, status.max()) == (np.float32, Status.BACKUP)

    seen = {key: values[:3] for key, values in seen.items()}
    seen["obs"][0, 0], seen["state"][1, 0] = np.nan, np.inf
    broken, flagged = exported.run(None, seen)
    assert (flagged.tolist(), np.abs(broken).max() <= 1) == ([Status.UNSAFE, Status.UNSAFE, status[2]], True)


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "safe_wrappers", "onnx", "numba", "casadi"]))
import gymnasium as gym, numpy as np, onnxruntime
env, policy, widest = gym.make(sys.argv[2]), onnxruntime.InferenceSession(sys.argv[1]), 0
obs, _ = env.reset(seed=0, options={"x_init": 0.02, "y_init": 0.02})
for _ in range(100):
    action, status = policy.run(None, {"obs": obs[None], "state": np.array([env.unwrapped.state])})
    assert status[0] < 5 and env.action_space.contains(action[0])
    obs, *_ = env.step(action[0])
    widest = max(widest, abs(env.unwrapped.state[-2]))
print(widest)
"""


@pytest.mark.parametrize("case", ["SAC", "learned", "discrete"])
def test_a_reckless_policy_is_safe_in_closed_loop_without_torch(case, tmp_path):
    name, example, limit = (
        ("CartPole-v1", "cart_pole", 0.2095) if case == "discrete" else ("Pendulum-v1", "pendulum", 0.3)
    )
    system = (defined := runpy.run_path(ROOT / f"examples/{example}.py"))["system"]
    if case == "learned":
        system = sw.LearnedModel.load(ROOT / "tests/stored/pendulum-1.json", defined["margin"]).system
    model = SAC("MlpPolicy", name, buffer_size=10) if case == "SAC" else PPO("MlpPolicy", name)
    (model.actor.mu if case == "SAC" else model.policy.action_net).bias.data[0] = 5.0
    export_onnx(model, tmp_path / "policy.onnx", filter=sw.DYSFilter(system))
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tmp_path / "policy.onnx", name], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert 0.03 < float(done.stdout) <= limit


def test_the_action_limits_are_inside_and_a_dict_has_an_input_per_key(tmp_path):
    env = gym.Wrapper(Line())
    env.observation_space = gym.spaces.Dict(near=Line().observation_space, mode=gym.spaces.Discrete(3))
    env.action_space = gym.spaces.Box(-1, 1, (2,))
    model = PPO("MultiInputPolicy", env)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = torch.tensor([-5.0, 3.0])
    flt = sw.DYSFilter(integrator(lambda x: x[0], n=2, low=-9, high=9), alpha=1)
    export_onnx(model.policy, tmp_path / "policy.onnx", filter=flt, action_space=env.action_space)
    inputs = {"obs.near": np.zeros((1, 1), np.float32), "obs.mode": np.array([2]), "state": np.array([[0.5, 0]])}
    assert session(tmp_path / "policy.onnx").run(None, inputs)[0][0] == pytest.approx([-0.5, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 64}), (A2C, {"use_sde": True}), (TD3, {"learning_starts": 60, "buffer_size": 99})],
)
def test_a_trained_policy_behind_a_rescaling_needs_its_space_named_and_then_acts_as_it_did(
    algorithm, options, tmp_path
):
    safe = sw.SafeAction(Line([0.9], limit=3.0), sw.DYSFilter(integrator(lambda x: 1 - x, low=-3, high=3)))
    env, path = gym.wrappers.RescaleAction(safe, np.float32(-2), np.float32(0.01)), tmp_path / "policy.onnx"
    model = algorithm("MlpPolicy", env, seed=0, **options).learn(64)
    with pytest.raises(ValueError, match="pass action_space="):
        export_onnx(model, path, filter=safe.filter)
    export_onnx(model, path, filter=safe.filter, action_space=safe.action_space)
    exported = session(path)
    for start in (-5.0, 0.95):
        env.unwrapped.starts = [start]
        obs, info = env.reset()
        executed = env.step(model.predict(obs, deterministic=True)[0])[-1]["executed_action"]
        assert exported.run(None, {"obs": obs[None], "state": info["state"][None]})[0][0] == pytest.approx(
            executed, abs=1e-5
        )


def test_a_model_that_no_longer_matches_its_environment_is_not_exported(tmp_path, capsys):
    source = shutil.copyfile(ROOT / "examples/pendulum.py", tmp_path / "model.py")
    flags = ["--env", "Pendulum-v1", "--system", f"{source}:system", "--steps", "64", "--eval-episodes", "1"]
    assert main(["train", "--out", str(tmp_path / "run"), *flags]) == 0
    source.write_text(source.read_text().replace("15 *", "12 *"))
    assert main(["export", str(tmp_path / "run")]) == 1
    assert "does not match the environment" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.onnx"))


@pytest.mark.filterwarnings("ignore::safe_wrappers.SlowModelWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: None, "holds no filter"),
        (lambda: sw.DYSFilter(integrator(lambda x: 1 - x), guard=False), "no guard"),
        (lambda: sw.DYSFilter(integrator(lambda x: 1 - x), solver=sw.DYS(exact_finish=False)), "solves exactly"),
        (lambda: sw.DYSFilter(integrator(lambda x: 1 - x if x[0] > 0 else 1 - x / 2)), "cannot be compiled"),
        (lambda: sw.DYSFilter(sw.MultiAgentSystem(point_mass(), apart, 2)), "swarm"),
        (lambda: sw.DYSFilter(sw.simulated_system(gym.make("Pendulum-v1"), lambda x: 0.3 - x[0].abs())), "simulator"),
    ],
)
def test_what_cannot_be_exported_with_its_guard_is_refused(make, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        export_onnx(PPO("MlpPolicy", Line()), tmp_path / "policy.onnx", filter=make())
    assert not list(tmp_path.iterdir())


def test_a_recurrent_policy_is_refused_in_one_line_whose_remedy_works(tmp_path):
    env, path = sw.SafeAction(Line([0.9]), sw.DYSFilter(integrator(lambda x: 1 - x))), tmp_path / "policy.onnx"
    with pytest.raises(ValueError, match=r"^A recurrent policy .* FrameStackObservation.*$"):
        export_onnx(RecurrentPPO("MlpLstmPolicy", env), path, filter=env.filter)
    assert not list(tmp_path.iterdir())

    stacked = gym.wrappers.FrameStackObservation(env, 3)
    model, (obs, info) = PPO("MlpPolicy", stacked, seed=0), stacked.reset()
    export_onnx(model, path, filter=env.filter)
    executed = stacked.step(model.predict(obs, deterministic=True)[0])[-1]["executed_action"]
    action, _ = session(path).run(None, {"obs": obs[None], "state": info["state"][None]})
    assert action[0] == pytest.approx(executed, abs=1e-5)


def test_other_threads_see_torch_unchanged_and_go_on_filtering(tmp_path):
    def settings():
        validates = torch.distributions.Distribution._validate_args
        compiling = torch.compiler.is_exporting(), torch.compiler.is_compiling()
        return validates, torch.backends.mkldnn.enabled, compiling, torch.get_default_dtype()

    exported, running = (sw.DYSFilter(integrator(lambda x: 1 - x), alpha=1) for _ in range(2))
    model, before, seen = PPO("MlpPolicy", Line()), settings(), []
    action = running([0.9], [1.0]).action.item()
    with ThreadPoolExecutor() as pool:
        export = pool.submit(export_onnx, model, tmp_path / "policy.onnx", filter=exported)
        while not export.done():
            seen.append((settings(), running(torch.tensor([0.9]).double(), torch.ones(1).double()).action.item()))
            time.sleep(0.005)
    export.result()
    assert {each for each, _ in seen} == {before} == {settings()}
    assert [each for _, each in seen] == pytest.approx([action] * len(seen))


class Branching(FlattenExtractor):
    """Only this process's path leads to it."""

    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


def test_a_users_own_layers_are_exported_or_torchs_reason_is_given(tmp_path):
    class Shifted(FlattenExtractor):
        def forward(self, observations):
            return observations + 5

    flt, path = sw.DYSFilter(integrator(lambda x: 1 - x)), tmp_path / "policy.onnx"
    with pytest.raises(RuntimeError, match=r"(?s)could not export.*data-dependent"):
        export_onnx(PPO("MlpPolicy", Line(), policy_kwargs={"features_extractor_class": Branching}), path, filter=flt)
    assert not list(tmp_path.iterdir())

    model = PPO("MlpPolicy", Line(), seed=0, policy_kwargs={"features_extractor_class": Shifted})
    export_onnx(model, path, filter=flt)
    obs = np.zeros((1, 1), np.float32)
    action, _ = session(path).run(None, {"obs": obs, "state": np.array([[-9.0]])})
    assert action == pytest.approx(model.predict(obs, deterministic=True)[0], rel=1e-4)


@pytest.mark.parametrize("out", ["missing/policy.onnx", "folder.onnx", "file/policy.onnx", "model.zip"])
def test_a_path_that_cannot_be_written_gets_one_message_and_leaves_nothing(out, tmp_path, capsys):
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "file").touch()
    assert main(["export", str(STORED), "--out", str(tmp_path / out)]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"error: Cannot write {tmp_path / out}: ")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder.onnx"]


def test_the_missing_extra_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.delitem(sys.modules, "safe_wrappers.export")
    assert main(["export", str(STORED), "--out", str(tmp_path / "policy.onnx")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line == 'error: Exporting needs ONNX. In the safe_wrappers checkout, run: pip install ".[onnx]"'


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("project", [True, False])
@pytest.mark.parametrize("method", ["forward", "_predict"])
@pytest.mark.parametrize("route", ["jit", "export", "make_fx", "onnx", "legacy onnx"])
def test_no_other_route_yields_a_policy_that_has_lost_its_filter(route, method, project, tmp_path):
    env = sw.SafeAction(Line(), sw.DYSFilter(integrator(lambda x: 1 - x)), observe_state=True)

    class Deployed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = PPO(SafePolicy, env, policy_kwargs={"filter": env.filter, "project": project}).policy

        def forward(self, obs, state):
            return getattr(self.policy, method)({"obs": obs, "state": state}, deterministic=True)[0]

    export = {
        "jit": torch.jit.trace,
        "export": torch.export.export,
        "make_fx": lambda module, inputs: torch.fx.experimental.proxy_tensor.make_fx(module)(*inputs),
        "onnx": lambda *arguments: torch.onnx.export(*arguments, tmp_path / "policy.onnx", verbose=False),
        "legacy onnx": lambda *arguments: torch.onnx.export(*arguments, tmp_path / "policy.onnx", dynamo=False),
    }[route]
    with pytest.raises(RuntimeError, match="cannot be traced or exported"):
        export(Deployed(), (torch.zeros(1, 1), torch.zeros(1, 1).double()))
    assert not list(tmp_path.iterdir())
