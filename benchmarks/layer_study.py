"""The step size, the step count and the gradient modes, on 20-agent crowds: `python benchmarks/layer_study.py`.

Draws assets/layer_study.png.
"""

from pathlib import Path

import common
import numpy as np
import torch
from layers import ours
from matplotlib.figure import Figure
from problems import crowd, dense

import safe_wrappers as sw

STEPS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
ZETAS = (0.2, 0.5, 0.8, 0.95)
MODES = ("implicit", "unrolled", "jacobian_free", "straight_through")
PROBLEM = dense(*crowd(20))


def run(**settings):
    """The result, and each sample's gradient to the action, A and b."""
    inputs = [torch.tensor(array, requires_grad=True) for array in PROBLEM]
    result = sw.project(*inputs, low=-1, high=1, solver=sw.DYS(**settings))
    incoming = torch.tensor(np.random.default_rng(0).normal(size=PROBLEM[0].shape))
    gradients = torch.autograd.grad(result.action, inputs, incoming, materialize_grads=True)
    return result, torch.cat([gradient.flatten(1) for gradient in gradients], dim=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    _, exact = run()
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    common.print_header("steps", *STEPS)
    plain = [{"exact_finish": False, "max_iterations": steps, "tolerance": 0} for steps in STEPS]
    for zeta in ZETAS:
        residuals = [run(zeta=zeta, **each)[0].residual.median().item() for each in plain]
        common.print_row(f"median residual, ζ = {zeta}", *(f"{value:.0e}" for value in residuals))
        left.loglog(STEPS, residuals, "o-", label=f"ζ = {zeta}")
    for mode in MODES:
        cosines = [torch.cosine_similarity(run(gradient=mode, **each)[1], exact).mean().item() for each in plain]
        common.print_row(f"mean cosine, {mode}", *(f"{value:.3f}" for value in cosines))
        right.plot(STEPS, cosines, "o-", label=mode)
    for axes, title in ((left, "Median residual"), (right, "Mean cosine to the exact gradient, ζ = 0.8")):
        axes.set(title=title, xlabel="Plain steps")
        axes.legend(frameon=False)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "assets/layer_study.png", dpi=120)

    solvers = {"exact finish": sw.DYS(), "200 plain steps": sw.DYS(exact_finish=False)}
    common.print_header("solver", "ms", "samples solved")
    for name, seconds in common.median_times({name: ours(*PROBLEM, each) for name, each in solvers.items()}).items():
        solved = sw.project(*PROBLEM, low=-1, high=1, solver=solvers[name]).feasible.mean()
        common.print_row(name, f"{1000 * seconds:.1f}", f"{solved:.0%}")
