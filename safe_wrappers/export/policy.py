"""`export_onnx`: the network's graph from torch's exporter, joined to the filter's."""

import inspect
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from gymnasium import spaces
from onnx import helper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from .._files import replacing
from ..filters import SafetyFilter
from ..sb3 import SafePolicy
from ..status import Status
from ..systems.structure import probe_states
from ..wrappers.actions import fit
from .filter import check_exportable, filtered
from .graph import DOUBLE, INT64, Graph, Value
from .network import network_of


def export_onnx(
    model: BaseAlgorithm | BasePolicy,
    path: str | os.PathLike[str],
    *,
    filter: SafetyFilter | None = None,
    action_space: spaces.Space[Any] | None = None,
) -> None:
    """Write a policy's deterministic action, behind its filter and its guard, as one file for onnxruntime.

    The inputs are batches: `obs`, as `predict` takes it, and the float64 `state`. The outputs are `action`, for
    the environment below the filter, and `status`, a `Status` per sample. A `Dict` observation has an input
    `obs.KEY` per key.

    Args:
        model: An SB3 model, or its policy.
        path: Ends in .onnx. Nothing is written there unless the whole export succeeds.
        filter: Usually `env.filter`. By default, the one that a `SafePolicy` holds.
        action_space: That of the environment below the filter, needed unless the policy's bounds are the filter's.
            If it is not the policy's own, the policy's actions are mapped onto it as by `RescaleAction`.

    Raises:
        ValueError: If the filter cannot be exported with its guard; the message says why.
    """
    policy = model.policy if isinstance(model, BaseAlgorithm) else model
    if not isinstance(policy, BasePolicy):
        raise TypeError(f"export_onnx needs an SB3 model or policy, not a {type(model).__name__}.")
    if "lstm_states" in inspect.signature(policy._predict).parameters:
        raise ValueError(
            "A recurrent policy cannot be exported, since the file keeps no memory between steps. Train PPO behind "
            "gymnasium's FrameStackObservation, or run this policy in Python behind sw.SafeAction."
        )
    if Path(path).suffix.lower() != ".onnx":
        raise ValueError(f"Cannot write {path}: an export goes to a file that ends in .onnx.")
    filter = filter or (policy.filter if isinstance(policy, SafePolicy) else None)
    if not isinstance(filter, SafetyFilter):
        raise ValueError("This policy holds no filter, and alone it is not safe. Pass filter=env.filter.")
    check_exportable(filter)
    space = _space_below(filter, policy, action_space)
    exported = network_of(policy, space)
    _append_filter(exported.graph, fit(filter, space), space)
    exported.doc_string = f"A policy behind {filter!r}. Its action is certified unless the status is UNSAFE."
    helper.set_model_props(exported, {"dt": str(filter.system.dt), "statuses": " ".join(Status.__members__)})
    onnx.checker.check_model(exported)
    try:
        with replacing(Path(path)) as partial:
            partial.write_bytes(exported.SerializeToString())
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Name a file in a folder that can be written.") from None


def _space_below(filter: SafetyFilter, policy: BasePolicy, given: Any) -> Any:
    """A policy cannot tell whether a wrapper rescaled its actions, so that is never guessed."""
    own = policy.action_space
    if given is not None and given != own:
        boxes = all(isinstance(each, spaces.Box) and each.is_bounded() for each in (own, given))
        if not boxes or own.shape != given.shape or isinstance(policy, SafePolicy):
            raise ValueError(f"This policy's actions, {own}, cannot be rescaled to {given}. Pass its own action space.")
        return given
    if given is None and isinstance(own, spaces.Box) and not isinstance(policy, SafePolicy):
        fit(filter, own)  # which explains a wrong size
        *_, low, high = filter.program().constraints(probe_states(filter.system.state_dim, 6))
        if not np.allclose(np.hstack([low, high]), np.r_[own.low.ravel(), own.high.ravel()]):
            raise ValueError(
                f"The policy acts in {own}, but the filter's bounds are {low[0]} to {high[0]}. If this is the right "
                "filter, pass action_space=, the space of the environment below it and below any RescaleAction."
            )
    return own


def _append_filter(network: onnx.GraphProto, filter: SafetyFilter, space: Any) -> None:
    graph, system = Graph(), filter.system
    nominal, choices = Value(graph, "nominal"), getattr(system, "actions", None)
    if isinstance(space, spaces.Discrete):
        nominal = graph.apply("Gather", choices, nominal)
    action, status = filtered(filter, Value(graph, "state"), nominal.then("Cast", to=DOUBLE))
    if isinstance(space, spaces.Discrete):
        distances = (action.then("Unsqueeze", [1]) - choices).then("ReduceL1", [2], keepdims=0)
        action = distances.then("ArgMin", axis=1, keepdims=0) + int(space.start)

    del network.output[:]
    network.input.append(helper.make_tensor_value_info("state", DOUBLE, ["batch", system.state_dim]))
    outputs: Any = (
        ("action", action, helper.np_dtype_to_tensor_dtype(space.dtype), space.shape),
        ("status", status, INT64, ()),
    )
    for name, value, kind, shape in outputs:
        shaped = value.then("Reshape", [-1, *shape])
        graph.nodes.append(helper.make_node("Cast", [shaped.name], [name], to=kind))
        network.output.append(helper.make_tensor_value_info(name, kind, ["batch", *shape]))
    network.node.extend(graph.nodes)
    network.initializer.extend(graph.constants.values())
