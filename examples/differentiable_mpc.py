"""A small MPC whose output passes through the filter, and whose cost is tuned by the gradient through both."""

import torch

import safe_wrappers as sw

DT, HORIZON, GOAL = 0.1, 10, torch.tensor([2.0, 0.0])
system = sw.System(
    f=lambda x: torch.cat([x[2:], torch.zeros(2)]),
    g=lambda x: torch.eye(4)[:, 2:],
    h0=lambda x: x[:2].norm() - 0.6,
    state_dim=4,
    low=-1,
    high=1,
    dt=DT,
)
flt = sw.DYSFilter(system)

# On each axis, positions over the horizon are where it coasts to, plus REACH times the planned accelerations.
steps = torch.arange(1, HORIZON + 1)
REACH = DT**2 * (steps[:, None] - steps + 0.5).clamp(min=0)


def mpc(state, effort):
    """The first action of the plan with the least squared distance from the goal plus weighted effort."""
    misses = GOAL - state[:2] - DT * steps[:, None] * state[2:]
    return torch.linalg.solve(REACH.T @ REACH + effort * torch.eye(HORIZON), REACH.T @ misses)[0]


log_effort = torch.tensor(2.0, requires_grad=True)
optimizer = torch.optim.Adam([log_effort], 0.2)
for update in range(20):
    state, cost, least = torch.tensor([-2.0, 0.4, 0, 0]), 0.0, torch.inf
    for _ in range(60):
        state = system.next_state(state, flt(state, mpc(state, log_effort.exp())).action)
        cost, least = cost + DT * (state[:2] - GOAL).square().sum(), min(least, system.margins(state).min())
    optimizer.zero_grad()
    cost.backward()
    optimizer.step()
    if update in (0, 19):
        print(f"Update {update}: cost {cost.item():.1f}, least margin {least:+.3f}")
