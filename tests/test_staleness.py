"""Whatever a model reads is followed or stops the run. A wall that moves from 5 to 2 is never left at 5."""

import copy
import ctypes
import dataclasses
import pickle
import sys
import types
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from toys import Line, integrator

import safe_wrappers as sw

WALL = 5.0


def in_a_closure():
    wall = 5.0

    def move():
        nonlocal wall
        wall = 2.0

    return lambda x: wall - x, move


def in_a_global():
    def helper(x):
        return WALL - x

    return lambda x: helper(x), partial(setattr, sys.modules[__name__], "WALL", 2.0)


def in_an_array():
    walls = np.array([5.0])
    return lambda x: torch.as_tensor(walls) - x, partial(walls.fill, 2.0)


def in_a_default_argument():
    walls = np.array([5.0])
    return lambda x, walls=walls: float(walls[0]) - x, partial(walls.fill, 2.0)


def in_nested_containers():
    settings = {"room": {"walls": [9.0, 5.0]}}
    return lambda x: min(settings["room"]["walls"]) - x, partial(settings["room"]["walls"].append, 2.0)


def in_a_rebound_tensor():
    room = types.SimpleNamespace(wall=torch.tensor(5.0))
    return lambda x: room.wall - x, partial(setattr, room, "wall", torch.tensor(2.0))


def behind_a_property():
    class Base:
        def margin(self, x):
            return self.wall - x

    @dataclasses.dataclass(slots=True)
    class Room(Base):
        width: float = 10.0
        wall = property(lambda self: self.width / 2)

    room = Room()
    return room.margin, partial(setattr, room, "width", 4.0)


def in_a_modules_attribute():
    network = torch.nn.Sequential(torch.nn.Hardtanh(-10.0, 5.0))
    return lambda x: network(torch.tensor(7.0)) - x, partial(setattr, network[0], "max_val", 2.0)


def in_a_rebound_module():
    room = types.SimpleNamespace(act=torch.nn.PReLU(init=5.0))
    return lambda x: -room.act(-torch.ones(1)) - x, partial(setattr, room, "act", torch.nn.PReLU(init=2.0))


def in_a_branch():
    room = types.SimpleNamespace(shape="wide")
    return partial(lambda x, room: (5 if room.shape == "wide" else 2) - x, room=room), partial(
        setattr, room, "shape", "narrow"
    )


def by_its_name():
    room, name = types.SimpleNamespace(wall=5.0), "wall"
    return lambda x: getattr(room, name) - x, partial(setattr, room, name, 2.0)


def through_a_library():
    room = dataclasses.make_dataclass("Room", ["wall"])(5.0)
    return lambda x: dataclasses.astuple(room)[0] - x, partial(setattr, room, "wall", 2.0)


def in_c_memory():
    wall = ctypes.c_double(5.0)
    return lambda x: wall.value - x, partial(setattr, wall, "value", 2.0)


HOLDERS = [
    *(in_a_closure, in_a_global, in_an_array, in_a_default_argument, in_nested_containers, in_a_rebound_tensor),
    *(behind_a_property, in_a_modules_attribute, in_a_rebound_module, in_a_branch, by_its_name, through_a_library),
]


@pytest.fixture(autouse=True)
def _wall(monkeypatch):
    monkeypatch.setitem(globals(), "WALL", 5.0)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_that_cannot_be_followed_stops_the_next_call(holder):
    h0, move = holder()
    flt = sw.DYSFilter(integrator(h0), alpha=1, guard=False)
    assert flt([4.5], [1.0]).action == [0.5]
    move()
    for use in (lambda: flt([4.5], [1.0]), lambda: flt.system.within(np.zeros(1), np.ones(1)), flt.system.twin):
        with pytest.raises(sw.StaleModelError, match=r"in place.*bind it"):
            use()


@pytest.mark.parametrize("holder", [in_a_closure, in_c_memory])
def test_a_change_at_a_reset_stops_the_run_before_any_action(holder):
    h0, move = holder()
    env = sw.SafeAction(Line(), sw.DYSFilter(integrator(h0)))
    env.reset()
    move()
    with pytest.raises(sw.StaleModelError):
        env.reset(), env.step([1.0])
    assert env.unwrapped.received == []


def test_lambdas_from_a_loop_are_refused_unless_they_bind_their_value():
    late, bound = [], []
    for wall in (5.0, 2.0):
        late.append(integrator(lambda x: wall - x))  # noqa: B023
        bound.append(integrator(lambda x, wall=wall: wall - x))
    assert [system.margins([1.0]) for system in bound] == [4, 1]
    with pytest.raises(sw.StaleModelError, match=r"\(wall\)"):
        late[0].margins([1.0])


def test_changes_that_leave_the_model_as_it_was_are_no_error():
    room = types.SimpleNamespace(wall=torch.tensor(5.0), calls=0, far=9.0)

    def h0(x):
        room.calls += 1
        return room.wall - x - float(room.far < 0)

    system = integrator(h0)
    room.far, room.wall = 8.0, torch.tensor(5.0)
    assert system.margins([1.0]) == 4
    calls = room.calls
    assert (system.margins([1.0]), room.calls) == (4, calls)
    room.wall.fill_(2.0)
    assert system.margins([1.0]) == 1


def test_a_value_that_keeps_raising_a_false_alarm_is_named(monkeypatch):
    monkeypatch.setattr("safe_wrappers.systems.staleness.MANY_ALARMS", 3)
    room = types.SimpleNamespace(steps=0, state=0, settings=types.SimpleNamespace(steps=5, kind="state"))
    system = integrator(lambda x: room.settings.steps - len(room.settings.kind) - x)
    with pytest.warns(sw.SlowModelWarning, match="^steps keeps changing"):
        margins = [vars(room).update(steps=i, state=i) or system.margins([1.0]) for i in range(1, 4)]
    assert margins == [-1] * 3


def test_a_model_in_torch_follows_a_rebound_name_and_says_so():
    h0, move = in_a_closure()
    with pytest.warns(sw.SlowModelWarning):
        system = integrator(lambda x: h0(x) if x[0] < 1e9 else x)
    move()
    with pytest.warns(UserWarning, match=r"\(wall\) changed"):
        assert system.margins([1.0]) == 1


def test_a_swarms_pair_margin_is_watched_too():
    room = types.SimpleNamespace(gap=0.5)
    flt = sw.DYSFilter(sw.MultiAgentSystem(integrator(None), lambda a, b: (a - b).norm() - room.gap, 2), guard=False)
    room.gap = 1.0
    with pytest.raises(sw.StaleModelError, match="gap"):
        flt([[0.0], [3.0]], [[0.0], [0.0]])


def test_a_bound_in_a_tensor_cannot_outgrow_the_action_space():
    high = torch.tensor(0.5)
    env = sw.SafeAction(Line(), sw.DYSFilter(integrator(lambda x: 100 - x, high=high)))
    env.reset()
    high.fill_(3.0)
    assert env.step([2.0])[-1]["executed_action"] == 1


def test_least_margin_follows_a_tensor_when_gains_are_learnable():
    wall = torch.tensor(5.0)
    env = sw.SafeAction(Line(), sw.DYSFilter(integrator(lambda x: wall - x), learnable=True))
    env.reset()
    assert env.step([0.0])[-1]["least_margin"] == 5
    wall.fill_(1.0)
    assert env.step([0.0])[-1]["least_margin"] == 1


class Room:
    def __init__(self):
        self.wall, self.gap = torch.tensor(5.0), 0.0
        self.system = integrator(self.margin)

    def margin(self, x):
        return self.wall - self.gap - x


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda room: pickle.loads(cloudpickle.dumps(room))])
def test_a_copy_of_an_object_has_a_system_that_follows_the_copy(duplicate):
    room = Room()
    twin = duplicate(room)
    twin.wall.fill_(2.0)
    assert (room.system.margins([1.0]), twin.system.margins([1.0])) == (4, 1)
    twin.gap = 0.5
    with pytest.raises(sw.StaleModelError):
        twin.system.margins([1.0])


def test_a_system_that_its_own_functions_refer_to_can_be_pickled_even_when_stale():
    room = Room()
    room.gap = 1.0
    assert pickle.loads(pickle.dumps(room.system)).margins([1.0]) == 3
