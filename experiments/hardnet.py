"""HardNet's unicycle (arXiv 2410.10807), trained by backpropagation through our layer, under the paper's rows."""

import math
import time

import numpy as np
import torch
from harness import in_parallel, options, panels_of, spread, write_table
from matplotlib.patches import Ellipse

import safe_wrappers as sw

ELLIPSES = torch.tensor([[-2.25, 0.5, 0.5, 0.75], [-0.8, 0.0, 0.5, 0.5]], dtype=torch.float64)
DT, STEPS, NOSE = 0.02, 50, 0.1
UPDATES, BATCH = 1000, 64


def f(x):
    """The state is (x, y, heading, speed, turn rate). Works on a batch too."""
    _, _, heading, speed, turn = x.unbind(-1)
    return torch.stack([speed * heading.cos(), speed * heading.sin(), turn, 0 * turn, 0 * turn], dim=-1)


def margins(x):
    nose = x[:2] + NOSE * torch.stack([x[2].cos(), x[2].sin()])
    return (((nose - ELLIPSES[:, :2]) / ELLIPSES[:, 2:]) ** 2).sum(dim=1) - 1


def papers_filter():
    """ë + 30ė + 200e ≥ 0, and nothing else: the guard would add constraints that the paper does not have."""
    system = sw.System(f, lambda x: torch.eye(5)[:, 3:], margins, state_dim=5, dt=DT)
    return sw.DYSFilter(system, alpha=(10, 20), guard=False)


def shortfall(x, u):
    """Of the paper's rows, from the nose's motion worked out on paper."""
    along, turn = np.exp(1j * x[:, 2:3]), x[:, 4:]
    velocity = (x[:, 3:4] + 1j * NOSE * turn) * along
    acceleration = (u[:, :1] + 1j * NOSE * u[:, 1:]) * along + 1j * turn * velocity
    centres, radii = ELLIPSES[:, :2].numpy(), ELLIPSES[:, 2:].numpy()
    p, v, a = (
        np.stack([z.real, z.imag], axis=2) for z in (x[:, :1] + 1j * x[:, 1:2] + NOSE * along, velocity, acceleration)
    )
    p, v, a = (p - centres) / radii, v / radii, a / radii
    rows = 2 * (v * v + p * a).sum(axis=2) + 60 * (p * v).sum(axis=2) + 200 * ((p * p).sum(axis=2) - 1)
    return np.maximum(-rows, 0).max(axis=1)


def nominal(state):
    x, y, heading, speed, turn = state.unbind(1)
    distance = torch.hypot(x, y)
    wanted_speed = (-10 * distance * (x * heading.cos() + y * heading.sin())).clamp(-5, 5)
    wanted_turn = 10 * (x * heading.sin() - y * heading.cos()) / (distance + 1e-5)
    return 5 * torch.stack([wanted_speed - speed, wanted_turn - turn], dim=1)


def starts():
    """The paper's 833 for training and 84 for testing."""
    draws = np.random.RandomState(17).uniform(size=(1000, 5))
    states = torch.tensor(draws * [-4, 0, -math.pi / 4, 0, 0] + (1 - draws) * [-3.5, 0.5, -math.pi / 8, 0, 0])
    return states[:833], states[916:]


def roll_out(flt, policy, state):
    """The paper's Euler steps, split where the input is large. Returns the costs, and (state, input, duration)s."""
    cost, visited = 0.0, []
    for _ in range(STEPS):
        left = torch.full((len(state), 1), DT, dtype=torch.float64)
        while left.max() > 1e-12:
            u = sw.project(policy(state), *flt.rows(state)).action
            duration = torch.minimum(left, 2 / u.detach().abs().amax(dim=1, keepdim=True))
            cost = cost + duration[:, 0] * (
                state**2 @ state.new_tensor([100, 100, 0, 0.1, 0.1]) + 0.1 * (u**2).sum(dim=1)
            )
            visited.append((state.detach().numpy(), u.detach().numpy(), duration[:, 0].numpy()))
            state, left = state + duration * (f(state) + torch.nn.functional.pad(u, (3, 0))), left - duration
    return cost, visited


@torch.no_grad()
def test(flt, policy):
    """The mean cost, the starts whose integrated shortfall is above the paper's 1e-4, and the paths."""
    costs, visited = roll_out(flt, policy, starts()[1])
    violations = sum(shortfall(x, u) * duration for x, u, duration in visited) > 1e-4
    return costs.mean().item(), int(violations.sum()), np.array([x[:, :2] for x, _, _ in visited])


def train(seed, updates):
    torch.manual_seed(seed)
    begun, flt, (training, _), curve = time.perf_counter(), papers_filter(), starts(), []
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    network = torch.nn.Sequential(linear(6, 200), relu(), linear(200, 200), relu(), linear(200, 2))
    network[-1].weight.data *= 0.1

    def policy(state):
        x, y, heading, speed, turn = state.unbind(1)
        features = torch.stack([x + 2, 2 * y, heading.cos(), 2 * heading.sin(), speed / 3 - 1, turn / 3], dim=1)
        return nominal(state) + 20 * network(features.float())

    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=updates, pct_start=0.1)
    for _ in range(updates):
        loss = roll_out(flt, policy, training[torch.randint(len(training), (BATCH,))])[0].mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 100.0)
        optimizer.step()
        schedule.step()
        curve.append(loss.item())
    return *test(flt, policy), (time.perf_counter() - begun) / 60, curve


if __name__ == "__main__":
    given = options(__doc__)
    results = in_parallel(train, [(seed, 20 if given.quick else UPDATES) for seed in range(given.seeds)])
    costs, violations, paths, minutes, curves = zip(*results, strict=True)
    rows = [["Ours", spread(costs), sum(violations), spread(minutes)]]
    for name, policy in (("CBF-QP on the nominal input", nominal), ("CBF-QP on twice it", lambda x: 2 * nominal(x))):
        cost, count, _ = test(papers_filter(), policy)
        rows.append([name, f"{cost:.1f}", count, ""])
    write_table(given.out / "hardnet.md", ["Policy", "Test cost", "Violations", "Minutes on one core"], rows)

    figure, (learning, plane) = panels_of(2)
    for curve in curves:
        learning.plot(np.convolve(curve, np.ones(10) / 10, "valid"), color="#2563eb", linewidth=1)
    for cost, name in ((518.85, "HardNet, test"), (487.9, "trajectory optimisation, test")):
        learning.axhline(cost, color="#52607a", linestyle=":")
        learning.annotate(name, (1, cost), xycoords=("axes fraction", "data"), ha="right", va="bottom")
    learning.set(title="Training cost, one line per seed", xlabel="Updates", ylim=(470, 600))
    plane.plot(*paths[0].transpose(2, 0, 1), color="#2563eb", linewidth=0.5, alpha=0.5)
    for x, y, width, height in ELLIPSES.tolist():
        plane.add_patch(Ellipse((x, y), 2 * width, 2 * height, color="#52607a"))
    plane.plot(0, 0, "o", color="#15934f")
    plane.set(title="The 84 test paths, seed 0", aspect="equal")
    figure.savefig(given.out / "hardnet.png", dpi=110)
