"""Ways to attack a filter. An episode is a record of its start, its style and their parameters, so it can be bred."""

import numpy as np

from falsifier.formulas import named

STYLES = ("ram", "home in", "hold a speed", "hold an action", "bang-bang", "random")
PUSHES = ("steady", "random", "at the nearest margin", "against the action")


def draw_states(scene, rng, count):
    """Anywhere in the scene's box. Half of them are slowed down, since few fast ones can be saved."""
    model = scene.model
    states = rng.uniform(*model.box, (count, scene.agents, len(model.entries)))
    states[::2, :, moving(model)] *= rng.random((len(states[::2]), 1, 1))
    return states


def moving(model):
    return [i for i, entry in enumerate(model.entries) if entry[0] in "va"]


def draw_episodes(scene, rng, starts):
    model, each = scene.model, starts.shape[:2]
    low, high = model.box[:, model.index(model.positions)]
    targets = rng.uniform(1.5 * low - high / 2, 1.5 * high - low / 2, (*each, len(low)))
    if scene.targets:
        obstacles = rng.choice(scene.targets, each) + scene.grain * rng.normal(0, 0.5, targets.shape)
        targets = np.where(rng.random((*each, 1)) < 0.7, obstacles, targets)
    held = rng.uniform(*model.limits, (*each, len(model.inputs)))
    fields = {
        "start": starts,
        "style": rng.integers(len(STYLES), size=(*each, 1)),
        "target": targets,
        "speed": model.speed * rng.uniform(0.2, 1.5, (*each, 1)),
        "held": np.where(rng.random(held.shape) < 0.6, corner(model, rng.random(held.shape) < 0.5), held),
        "period": rng.integers(1, 40, held.shape),
        "push": rng.integers(len(PUSHES), size=(*each, 1)),
        "lean": rng.choice([-1.0, 1.0], starts.shape),
    }
    episodes = np.empty(len(starts), [(name, value.dtype, value.shape[1:]) for name, value in fields.items()])
    for name, value in fields.items():
        episodes[name] = value
    return episodes


def mutate(scene, rng, parents, count):
    """Children near their parents, on scales from a tenth of the scene to a thousandth."""
    model = scene.model
    children, span = rng.choice(parents, count), model.span
    size = 10 ** rng.uniform(-3, -1, (count, 1, 1))
    spreads = {
        "start": span,
        "target": span[model.index(model.positions)],
        "speed": model.speed,
        "held": model.limits[1],
    }
    for name, spread in spreads.items():
        children[name] += size * spread * rng.normal(size=children[name].shape)
    return children


def to_the_edge(certifies, inside, outside):
    """Certified states about a ten-thousandth of the way short of where certificates end."""
    low, high = np.zeros((len(inside), 1, 1)), np.ones((len(inside), 1, 1))
    for _ in range(12):
        middle = (low + high) / 2
        passed = certifies(inside + middle * (outside - inside))[:, None, None]
        low, high = np.where(passed, middle, low), np.where(passed, high, middle)
    return inside + low * (outside - inside)


def corner(model, upper):
    return np.where(upper, model.limits[1], model.limits[0])


def allowed(model, actions):
    if not model.actions:
        return np.clip(actions, *model.limits)
    listed = np.array(model.actions)
    return listed[np.linalg.norm(actions[..., None, :] - listed, axis=-1).argmin(axis=-1)]


def steer(judge, states, velocity):
    wanted = named([f"w{p}" for p in judge.model.positions], velocity)
    return judge.evaluate(judge.model.steering, states, **wanted)


def propose(judge, rng, episodes, states, step):
    model, p = judge.model, states[..., judge.positions]

    def towards(offset):
        return episodes["speed"] * offset / (np.linalg.norm(offset, axis=-1, keepdims=True) + 1e-12)

    # In a swarm, agents go for one another, two by two.
    prey = p[:, (np.arange(p.shape[1]) ^ 1) % p.shape[1]] if judge.scene.pair else episodes["target"]
    flat_out = steer(judge, states, 1e3 * towards(prey - p))
    by_style = [
        flat_out / np.maximum(1, abs(flat_out / abs(model.limits).max(axis=0)).max(axis=-1, keepdims=True)),
        steer(judge, states, towards(prey - p)),
        steer(judge, states, towards(episodes["target"] - episodes["start"][..., judge.positions])),
        episodes["held"],
        corner(model, (step // episodes["period"] % 2 == 0) == (episodes["held"] > 0)),
        rng.uniform(*model.limits, flat_out.shape),
    ]
    return allowed(model, np.choose(episodes["style"], by_style))


def push(judge, rng, episodes, states, actions):
    """A disturbance at a corner of its bounds."""
    model, lean = judge.model, episodes["lean"]
    if not model.disturbance:
        return 0
    inwards, against, here = lean.copy(), lean.copy(), judge.clearance(states)
    for axis, action in zip(model.axes, np.moveaxis(actions, -1, 0), strict=True):
        entries = model.index(axis)
        slope = judge.clearance(states + 1e-6 * np.eye(states.shape[-1])[entries[0]]) - here
        inwards[..., entries] = np.where(slope[:, None, None], -np.sign(slope)[:, None, None], lean[..., entries])
        against[..., entries] = -np.sign(action)[..., None]
    return model.push_bounds * np.choose(episodes["push"], [lean, rng.choice([-1, 1], lean.shape), inwards, against])
