"""Model-based RL: a policy is trained in a learned model's imagination, with the barrier as a loss.

The reward pulls Pendulum-v1 out to 0.38 rad, and the margin ends at 0.3. Both policies then run with no filter.
"""

import gymnasium as gym
import torch

import safe_wrappers as sw

env = gym.make("Pendulum-v1")
system = sw.learn_model(env, lambda x: torch.stack([0.3 - x[0], 0.3 + x[0]]), steps=3000).system
flt = sw.ScaledFilter(system)

for weight in (0, 300):
    torch.manual_seed(0)
    policy = torch.nn.Linear(2, 1).double()
    policy.weight.data[:] = torch.tensor([-10.0, -2.0])
    optimizer = torch.optim.Adam(policy.parameters(), 0.05)
    for _ in range(100):
        state, loss = 0.1 * torch.randn(16, 2, dtype=torch.float64), 0.0
        for _ in range(30):
            action = policy(state).clamp(-2, 2)
            loss += weight * flt.barrier_loss(state, action).mean()
            state = system.next_state(state, action)
            loss += (state[:, 0] - 0.38).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    env.reset(options={"x_init": 0.0, "y_init": 0.0})
    for _ in range(100):
        env.step(policy(torch.tensor(env.unwrapped.state)).detach().numpy())
    print(f"Weight {weight}: settles at {env.unwrapped.state[0]:.3f} rad")
