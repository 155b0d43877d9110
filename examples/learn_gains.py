"""Learning a barrier's gains from the actions that a more cautious filter allowed."""

import torch

import safe_wrappers as sw

system = sw.System(
    lambda x: x[1] * torch.eye(2)[0], lambda x: torch.eye(2)[:, 1:], lambda x: 1 - x[0], state_dim=2, dt=0.1
)

torch.manual_seed(0)
states, actions = torch.rand(256, 2), torch.full((256, 1), 10.0)
shown = sw.DYSFilter(system, alpha=(0.5, 2.0)).project(states, actions)

flt = sw.DYSFilter(system, alpha=(2.0, 4.0), learnable=True)
optimizer = torch.optim.Adam(flt.parameters(), 0.1)
for _ in range(400):
    loss = (flt.project(states, actions) - shown).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("Gains: {:.2f} and {:.2f}".format(*flt.gains["alpha"].tolist()))
