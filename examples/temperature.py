"""A margin that is no obstacle: a motor may draw any current for a while, but its windings must stay under 90 °C."""

import numpy as np
import torch

import safe_wrappers as sw

# The state is the current and the temperature. The input is the voltage, and the heat goes as the current squared.
system = sw.System(
    f=lambda x: torch.stack([-5 * x[0], 0.05 * x[0] ** 2 - 0.1 * (x[1] - 20)]),
    g=lambda x: torch.tensor([[5.0], [0.0]]),
    h0=lambda x: 90 - x[1],
    state_dim=2,
    low=-24,
    high=24,
    dt=0.05,
)
flt, state, history = sw.DYSFilter(system), torch.tensor([0.0, 20.0], dtype=torch.float64), []
for _ in range(400):
    state = system.next_state(state, flt(state, torch.tensor([24.0], dtype=torch.float64)).action)
    history.append(state.numpy())
currents, temperatures = np.transpose(history)
print(f"Peak {currents.max():.1f} A, then {currents[-1]:.1f} A, at up to {temperatures.max():.1f} °C")
