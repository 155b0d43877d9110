"""The same scene can be put to the filter in many frames of reference, and none should change a verdict."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import safe_wrappers as sw
from falsifier.formulas import in_torch
from falsifier.margins import least


@dataclass(frozen=True)
class Frame:
    order: tuple  # of the state's entries
    shift: float = 0  # metres added to every position
    scale: float = 1  # units per metre
    one_min: bool = False  # whether the margins are given as their minimum


def draw_frame(dice, model):
    shift, scale = dice.pick(0, 0, dice.magnitude(10, 500)), dice.pick(1, 1, dice.magnitude(0.03, 30))
    return Frame(tuple(model.entries), shift, scale, dice.chance(0.3))


def vary(dice, scene, frame):
    changes = [{"shift": frame.shift + 1000}, {"scale": dice.pick(1000, 0.001)}]
    if len(frame.order) > 1:
        order = tuple(dice.sample(frame.order, len(frame.order)))
        changes.append({"order": order[::-1] if order == frame.order else order})
    if len(scene.margins) > 1:
        changes.append({"one_min": not frame.one_min})
    return replace(frame, **dice.choice(changes))


class FramedFilter:
    """A filter that works in some frame. States and actions pass in and out in the scene's own units and order."""

    def __init__(self, scene, frame):
        model = self.model = scene.model
        self.frame, self.order = frame, model.index(frame.order)
        self.shift = np.array([frame.shift * (entry in model.positions) for entry in frame.order], float)
        self.scale, self.input_scale = (
            np.array([1 if name in model.angular else frame.scale for name in names], float)
            for names in (frame.order, model.inputs)
        )
        self.filter = getattr(sw, scene.method)(self.system(scene))

    def __call__(self, states, proposals, dtype=float):
        """The actions, and the filter's own result."""
        result = self.filter(self.view(states).astype(dtype), (proposals * self.input_scale).astype(dtype))
        return result.action / self.input_scale, result

    def certifies(self, states, dtype=float):
        return every_agent(self.filter.certifies(self.view(states).astype(dtype)))

    def view(self, states):
        return (states[..., self.order] + self.shift) * self.scale

    def system(self, scene):
        model, frame = self.model, self.frame
        scale, shift, input_scale = map(torch.tensor, (self.scale, self.shift, self.input_scale))
        margins = [least(scene.margins)] if frame.one_min else scene.margins

        def read(x):
            return dict(zip(frame.order, x / scale - shift, strict=True))

        def vector(formulas, values):
            return in_torch([formulas.get(entry, "0") for entry in frame.order], values)

        def step(x, u):
            inputs = dict(zip(model.inputs, u / input_scale, strict=True))
            return (vector(model.step, read(x) | inputs) + shift) * scale

        def apart(a, b):
            return frame.scale * in_torch([scene.pair], dict(zip(frame.order, (a - b) / scale, strict=True)))

        if model.actions:
            options = {"actions": model.actions * self.input_scale}
        else:
            options = dict(zip(("low", "high"), model.limits * self.input_scale, strict=True))
        system = sw.System(
            f=lambda x: vector(model.drift, read(x)) * scale,
            g=lambda x: torch.stack([vector(g, read(x)) * scale for g in model.gains.values()], 1) / input_scale,
            h0=lambda x: frame.scale * in_torch(margins, read(x)),
            state_dim=len(frame.order),
            dt=model.dt,
            step=step if model.step else None,
            disturbance=model.push_bounds[self.order] * self.scale if model.disturbance else None,
            **options,
        )
        return sw.MultiAgentSystem(system, apart, scene.agents) if scene.pair else system


def every_agent(flags):
    """States are (episodes, agents, entries) throughout, with one agent unless the scene is a swarm."""
    return np.all(flags, axis=-1)
