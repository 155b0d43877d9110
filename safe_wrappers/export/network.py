"""A policy's network as an ONNX graph, from torch's exporter.

That runs in a process of its own, since it changes settings that all threads share: it turns oneDNN off, and it
raises the flag that makes every filter refuse to run. It also needs the distributions' checks off.
"""

import copy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import onnx
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor
from torch.distributions import Distribution

from ..sb3 import SafePolicy, SharedPolicy

OPSET = 20
# The caller's path lets it find a user's own layers. multiprocessing would run the user's script again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _convert; _convert(sys.argv[1])"


def network_of(policy: BasePolicy, action_space: Any) -> onnx.ModelProto:
    """From the observations to `nominal`, the deterministic action in `action_space`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "network")
        command = [sys.executable, "-c", _PROGRAM, str(path), *map(str, sys.path)]
        done = subprocess.run(command, input=cloudpickle.dumps(_Actor(policy, action_space)), capture_output=True)
        if done.returncode:
            raise RuntimeError(f"torch could not export this policy's network:\n{done.stderr.decode(errors='replace')}")
        return onnx.load_from_string(path.read_bytes())


class _Actor(torch.nn.Module):
    """What `predict` hands to the filter, or to the wrapper."""

    def __init__(self, policy: BasePolicy, space: Any) -> None:
        super().__init__()
        # After training, a distribution holds tensors with a graph, which torch refuses to copy.
        held = [vars(module.action_dist).values() for module in policy.modules() if hasattr(module, "action_dist")]
        copies = {
            id(value): value.detach().cpu() if isinstance(value, Tensor) else None
            for values in held
            for value in values
            if isinstance(value, Tensor | Distribution)
        }
        if isinstance(policy, SafePolicy):
            copies[id(policy.filter)] = None  # the network does not need it, and loading it would compile it
        self.policy, self.space = copy.deepcopy(policy, copies).cpu(), space

    def forward(self, obs: Any) -> Tensor:
        policy, space = self.policy, self.policy.action_space
        if isinstance(policy, SharedPolicy) and isinstance(policy.observation_space, spaces.Dict):
            obs = {"obs": obs}
        if isinstance(policy, SafePolicy):
            return policy.mean_action(obs)
        actions = policy._predict(obs, deterministic=True)
        if not isinstance(space, spaces.Box):
            return actions
        low, high, least, most = (
            torch.from_numpy(v.ravel()) for box in (space, self.space) for v in (box.low, box.high)
        )
        actions = low + 0.5 * (actions + 1) * (high - low) if policy.squash_output else actions.clamp(low, high)
        return actions if self.space == space else least + (actions - low) / (high - low) * (most - least)


def _convert(path: str) -> None:
    Distribution.set_default_validate_args(False)
    actor = cloudpickle.load(sys.stdin.buffer).eval()
    space = actor.policy.observation_space
    space = space["obs"] if isinstance(actor.policy, SharedPolicy) and isinstance(space, spaces.Dict) else space
    parts: dict[str, Any] = dict(space.items()) if isinstance(space, spaces.Dict) else {"": space}
    examples = {key: torch.as_tensor(np.zeros((2, *part.shape), part.dtype)) for key, part in parts.items()}
    batch = torch.export.Dim("batch")
    program: Any = torch.onnx.export(
        actor,
        (examples.get("", examples), {}),
        dynamic_shapes=({0: batch} if "" in examples else {key: {0: batch} for key in examples},),
        input_names=[f"obs.{key}" if key else "obs" for key in parts],
        output_names=["nominal"],
        opset_version=OPSET,
        verbose=False,
    )
    exported: onnx.ModelProto = program.model_proto
    for node in exported.graph.node:  # their stack traces name this machine's files
        del node.metadata_props[:]
    Path(path).write_bytes(exported.SerializeToString())
