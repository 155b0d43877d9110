"""`MultiAgentSystem`: many agents of one kind, and the margin that keeps them apart."""

import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats
from .._runtime.lock import locked
from .._runtime.precision import in_double
from .backend import Backend
from .contact import Contact, ContactProbe
from .model import Model, full_action
from .portable import Portable
from .structure import probe_states
from .system import System

MAX_AGENTS = 65_536
MAX_AGENTS_WITHOUT_REACH = 128

PairMargin = Callable[[Tensor, Tensor], Tensor]


class MultiAgentSystem(Portable):
    """Agents that each follow one `System`, safe where its margins and every pair's are at least zero.

    States are (num_agents, n) and actions (num_agents, m). Only agents near each other are compared. Where
    the pair's margin depends on nothing but the offset between two positions, `position` and `reach` are
    found from it. Otherwise pass them, or every pair is compared.

    Args:
        agent: One agent. Its `h0` keeps it off walls and obstacles, and may be None.
        h0: (n,), (n,) → (k,) or (), the margins between two agents, positive where safe.
        num_agents: From 1 to 65,536.
        position: The indices of the one to three state entries that say where an agent is.
        reach: A distance between two positions, beyond which the pair's margins are always positive.
    """

    def __init__(
        self,
        agent: System,
        h0: PairMargin,
        num_agents: int,
        *,
        position: Sequence[int] | None = None,
        reach: float | None = None,
    ) -> None:
        if not isinstance(agent, System):
            raise TypeError(f"agent must be a safe_wrappers.System, not a {type(agent).__name__}.")
        if not callable(h0):
            raise TypeError(f"h0 must be a function of two agents' states, but is a {type(h0).__name__}.")
        if agent.actions is not None or agent.disturbance.any() or agent.simulated:
            raise ValueError(
                "The guard for many agents needs an exact model with continuous actions. Leave out actions= and "
                "disturbance=, and describe the agent by f and g."
            )
        _check_count(num_agents, None)
        self.agent, self.h0, self.num_agents = agent, h0, int(num_agents)
        self._options: dict[str, Any] = {"position": position, "reach": reach}
        self._build()
        _check_count(num_agents, self.contact())

    origin = property(lambda self: self)
    dt = property(lambda self: self.agent.dt)
    state_dim = property(lambda self: self.agent.state_dim)
    action_dim = property(lambda self: self.agent.action_dim)
    low = property(lambda self: self.agent.low)
    high = property(lambda self: self.agent.high)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.num_agents, self.state_dim

    @property
    def action_shape(self) -> tuple[int, ...]:
        return self.num_agents, self.action_dim

    @property
    def relative_degrees(self) -> tuple[int, ...]:
        """Of the agent's own margins, then of the pair's."""
        return self.structure.degrees

    @property
    def compiled(self) -> bool:
        return self.agent.compiled and self.pair.compiled

    def backends(self) -> tuple[Backend, Backend]:
        """The agent's and the pair's, brought up to date with the model's tensors."""
        if self.agent.backend() is not self._agent_backend:
            self._build()
        return self._agent_backend, self.pair.backend()

    def contact(self) -> Contact:
        """How near two agents must be to matter to each other, for the margin's present tensors."""
        return self._probe.contact()

    def agility(self) -> float:
        """One over the time in which full action moves an agent by about its reach, per second."""
        contact, degree = self.contact(), min(filter(None, self.pair.relative_degrees), default=1)
        if not contact.position:
            return 0.0
        backend, formula = self.agent.backend(), partial(_push, position=contact.position, degree=degree)
        pushes = backend.once(
            (contact.position, degree), lambda: backend.sample(formula, probe_states(self.state_dim, 6))
        )
        return float(np.median(np.nan_to_num(pushes)) / contact.reach) ** (1 / degree)  # type: ignore[no-any-return]

    def with_agents(self, num_agents: int) -> "MultiAgentSystem":
        """The same system for another count. Nothing is compiled again."""
        _check_count(num_agents, self.contact())
        resized = object.__new__(MultiAgentSystem)
        vars(resized).update(vars(self), num_agents=int(num_agents))
        return resized

    def within(self, low: Floats, high: Floats) -> "MultiAgentSystem":
        """This system with its actions kept inside a box as well; itself, if they already are."""
        low, high = low.reshape(-1, self.action_dim), high.reshape(-1, self.action_dim)
        if (low != low[0]).any() or (high != high[0]).any():
            raise ValueError(
                "The action space gives the agents different bounds. Give all the same, keep each agent's own "
                "limit in its state, and make the System's low and high functions of the state."
            )
        self.recheck()
        agent = self.agent.within(low[0], high[0])
        return self if agent is self.agent else MultiAgentSystem(agent, self.h0, self.num_agents, **self._options)

    def twin(self) -> "MultiAgentSystem":
        """The same model, following the same tensors, with backends of its own."""
        self.recheck()
        return MultiAgentSystem(self.agent.twin(), self.h0, self.num_agents, **self._options)

    @locked
    def _build(self) -> None:
        self._agent_backend = self.agent.backend()
        model, n, m = self._agent_backend.model, self.state_dim, self.action_dim

        def both(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return torch.cat([function(x[:n]), function(x[n:])])

        def g(own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            return torch.block_diag(own(x[:n]), own(x[n:]))  # type: ignore[no-any-return]

        def step(own: Callable[[Tensor, Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
            return torch.cat([own(x[:n], u[:m]), own(x[n:], u[m:])])

        self.pair = System(  # two agents, with their states end to end
            partial(both, model.f),
            partial(g, model.g),
            _in_either_order(self.h0, n),
            state_dim=2 * n,
            dt=self.dt,
            low=partial(both, model.low),
            high=partial(both, model.high),
            step=model.step and partial(step, model.step),
        )
        own, shared = self.agent.structure, self.pair.structure
        degrees = shared.degrees if self.agent.h0 is None else own.degrees + shared.degrees
        relevant = own.relevant | shared.relevant[:n] | shared.relevant[n:]
        self.structure = replace(own, degrees=degrees, order=max(own.order, shared.order), relevant=relevant)
        self._probe = ContactProbe(self.pair, **self._options)

    def recheck(self) -> None:
        """Raise if its functions have changed, even in a way that costs too much to look for before every action."""
        self.agent.recheck()
        self.backends()
        self.pair.recheck()

    def _arguments(self) -> dict[str, Any]:
        return {"agent": self.agent, "h0": self.h0, "num_agents": self.num_agents, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "arguments" not in state:  # as release 0.1.0 saved it
            state = {"arguments": state | {"h0": pickle.loads(state["h0"])}}
        super().__setstate__(state)

    def __repr__(self) -> str:
        return f"MultiAgentSystem({self.agent!r}, num_agents={self.num_agents}, reach={self.contact().reach:.3g})"


AnySystem = System | MultiAgentSystem


def _push(model: Model, x: Tensor, position: tuple[int, ...], degree: int) -> Tensor:
    """The most that the action adds to this derivative of one entry of the position."""

    def rate(state: Tensor) -> Tensor:
        return state[list(position)]

    for _ in range(degree - 1):
        rate = model.lie_f(rate)  # type: ignore[assignment]
    return (model.lie_derivatives(rate, x)[1].abs() @ full_action(model, x, 0.0)).max()[None]


def _check_count(count: object, contact: Contact | None) -> None:
    if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_AGENTS:
        raise ValueError(f"num_agents must be a whole number from 1 to {MAX_AGENTS:,}, not {count!r}.")
    if contact and contact.reach == math.inf and count > MAX_AGENTS_WITHOUT_REACH:
        raise ValueError(
            f"The pair's margin does not show how far it reaches, so all {count * (count - 1) // 2:,} pairs would "
            f"be compared, which is limited to {MAX_AGENTS_WITHOUT_REACH} agents. Pass position=, the state "
            "entries that say where an agent is, and reach=, the distance beyond which a pair is always safe."
        )


@torch.no_grad()
def _in_either_order(h0: PairMargin, n: int) -> Callable[[Tensor], Tensor]:
    """The margins of two states end to end. If the order is seen to matter, as for a cone of view, both get rows.

    The guard does not rely on what is seen: it judges both orders unless the graph shows them to be the same.
    """
    margins, states = in_double(h0), torch.from_numpy(probe_states(2 * n, 18))
    try:
        symmetric = all(margins(x[:n], x[n:]).allclose(margins(x[n:], x[:n]), 1e-9, 0.0, True) for x in states)
    except Exception as error:
        raise ValueError(
            f"The pair's h0 failed on two states of shape ({n},): {error}. It must take two agents' states."
        ) from error

    def joint(x: Tensor) -> Tensor:
        first = margins(x[:n], x[n:])
        return first if symmetric else torch.cat([first.reshape(-1), margins(x[n:], x[:n]).reshape(-1)])

    return joint
