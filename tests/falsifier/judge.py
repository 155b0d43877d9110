"""What really happens, by SciPy's eighth-order integrator and the margins in NumPy. It never asks the filter."""

import numpy as np
from scipy.integrate import solve_ivp

from falsifier.formulas import in_numpy, named

TOLERANCE = 1e-9  # of a margin's usual size: the integrator's own error must not pass for a violation


class Judge:
    def __init__(self, scene, samples):
        self.scene, self.model = scene, scene.model
        self.rates = list(self.model.rates.values())
        self.positions = self.model.index(self.model.positions)
        self.usual = np.median(abs(self.margins(samples)), axis=(0, 1))

    def evaluate(self, formulas, states, **values):
        return in_numpy(formulas, named(self.model.entries, states) | values)

    def margins(self, states):
        own = self.evaluate(self.scene.margins, states)
        if not self.scene.pair:
            return own
        p = states[..., self.positions]
        others = [p - np.roll(p, k, axis=-2) for k in range(1, self.scene.agents)]
        pairs = [in_numpy([self.scene.pair], named(self.model.positions, offset)) for offset in others]
        return np.concatenate([own, np.min(pairs, axis=0)], axis=-1)

    def clearance(self, states):
        """Each episode's least margin, with all of them brought to a like size."""
        return (self.margins(states) / self.usual).min(axis=(-1, -2))

    def doomed(self, states):
        return self.evaluate([self.model.doomed or "False"], states).any(axis=(-1, -2))

    def advance(self, states, actions):
        """The states after one step, and the least clearance on the way there."""
        model = self.model
        inputs = named(model.inputs, np.clip(actions, *model.limits))
        if not model.has_path:
            after = self.evaluate([model.step[entry] for entry in model.entries], states, **inputs)
            return after, self.clearance(after)

        def rate(_, flat):
            return self.evaluate(self.rates, flat.reshape(states.shape), **inputs).ravel()

        accuracy = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12, "first_step": model.dt}
        flow = solve_ivp(rate, (0, model.dt), states.ravel(), dense_output=True, **accuracy)
        travel = abs(flow.y[:, -1].reshape(states.shape) - states)[..., self.positions].max()
        times = np.linspace(0, model.dt, int(np.clip(4 * travel / self.scene.grain, 24, 1000)))
        path = flow.sol(times[1:]).T.reshape(-1, *states.shape)
        if model.wrap:
            path[..., self.positions] = self.evaluate([model.wrap], path)
        return path[-1].copy(), self.clearance(path).min(axis=0)
