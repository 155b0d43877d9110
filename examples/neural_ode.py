"""The barrier as a regulariser: a neural ODE imitates paths that cut through a disc, and learns to go round it.

pip install torchdiffeq
"""

import torch
from torchdiffeq import odeint

import safe_wrappers as sw

# The network is the input of ẋ = u, so the barrier's rows say which velocities it may predict.
system = sw.System(torch.zeros_like, lambda x: torch.eye(2), lambda x: x.norm() - 0.5, state_dim=2, dt=0.1)
flt = sw.DYSFilter(system, guard=False)

times = torch.linspace(0, 3, 16)
starts = torch.stack([torch.full((16,), -1.5), torch.linspace(0.2, 1.0, 16)], dim=1)
straight = starts + times[:, None, None] * torch.tensor([1.0, 0.0])

for weight in (0, 10):
    torch.manual_seed(0)
    field = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.Adam(field.parameters(), 0.02)
    for _ in range(200):
        paths = odeint(lambda t, x, field=field: field(x), starts, times, method="midpoint")
        loss = (paths - straight).square().mean() + weight * flt.barrier_loss(paths, field(paths)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Weight {weight}: least margin {system.margins(paths).min():+.3f}")
