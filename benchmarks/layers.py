"""Each differentiable QP layer as a job: forward, then backward to the action, A and b. Jobs return the answer."""

from functools import cache

import numpy as np
import torch

import safe_wrappers as sw


def torch_job(forward, *arrays):
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    incoming = torch.tensor(np.random.default_rng(0).normal(size=arrays[0].shape))

    def job():
        answer = forward(*inputs)
        torch.autograd.grad(answer, inputs, incoming)
        return answer.detach()

    return job


def with_box(A, b):
    """For layers that take bounds as rows. Done ahead, so that they are not timed on it."""
    batch, _, m = A.shape
    box = np.broadcast_to(np.vstack([np.eye(m), -np.eye(m)]), (batch, 2 * m, m))
    return np.concatenate([A, box], axis=1), np.hstack([b, np.ones((batch, 2 * m))])


def ours(action, A, b, solver=sw.DYS()):  # noqa: B008
    if isinstance(A, sw.SparseRows):
        rows, values = lambda values: sw.SparseRows(values, A.columns), A.values
    else:
        rows, values = lambda values: values, A
    return torch_job(lambda u, A, b: sw.project(u, rows(A), b, low=-1, high=1, solver=solver).action, action, values, b)


@cache
def moreau_solver(batch, k, m):
    import moreau
    from moreau.torch import Solver

    inputs = torch.arange(m)
    return Solver(
        n=m,
        m=k + 2 * m,
        P_row_offsets=torch.arange(m + 1),
        P_col_indices=inputs,
        A_row_offsets=torch.cat([m * torch.arange(k), k * m + torch.arange(2 * m + 1)]),
        A_col_indices=inputs.repeat(k + 2),
        cones=moreau.Cones(num_nonneg_cones=k + 2 * m),
        settings=moreau.Settings(solver="active_set", device="cpu", batch_size=batch),
    )


def moreau(action, A, b):
    batch, k, m = A.shape
    solver, ones = moreau_solver(batch, k, m), np.ones((batch, m))
    values, offsets, P = np.hstack([A.reshape(batch, -1), ones, -ones]), np.hstack([b, ones, ones]), torch.tensor(ones)
    return torch_job(lambda q, A, b: solver.solve(P, A, q, b).x.reshape(batch, m), -action, values, offsets)


def jax_job(solve, action, A, b):
    import jax
    import jax.numpy as jnp

    inputs, identity = [jnp.asarray(array) for array in (-action, *with_box(A, b))], jnp.eye(action.shape[1])
    incoming = jnp.asarray(np.random.default_rng(0).normal(size=action.shape))

    @jax.jit
    def both_passes(*inputs):
        answer, pull_back = jax.vjp(jax.vmap(lambda q, G, h: solve(identity, q, G, h)), *inputs)
        return answer, pull_back(incoming)

    return lambda: jax.block_until_ready(both_passes(*inputs))[0]


def elastiqp(action, A, b):
    import elastiqp.jax

    return jax_job(lambda Q, q, G, h: elastiqp.jax.solve(Q, q, G, h, 1e3).x, action, A, b)


def elastiqp_torch(action, A, b):
    import elastiqp.torch

    Q = torch.eye(action.shape[1]).double()
    return torch_job(lambda q, G, h: elastiqp.torch.solve(Q, q, G, h, 1e3).x, -action, *with_box(A, b))


def qpax(action, A, b):
    import qpax

    none = np.zeros((0, action.shape[1])), np.zeros(0)
    return jax_job(lambda Q, q, G, h: qpax.solve_qp_primal(Q, q, *none, G, h), action, A, b)


def proxsuite(action, A, b):
    from proxsuite.torch.qplayer import QPFunction

    batch, k, m = A.shape
    G = np.concatenate([A, np.broadcast_to(np.eye(m), (batch, m, m))], axis=1)
    lower = torch.tensor(np.hstack([np.full((batch, k), -1e20), -np.ones((batch, m))]))
    layer, Q, none = QPFunction(), torch.eye(m).double().repeat(batch, 1, 1), torch.empty(0).double()
    upper = np.hstack([b, np.ones((batch, m))])
    return torch_job(lambda q, G, h: layer(Q, q, none, none, G, lower, h)[0].double(), -action, G, upper)


def qpth(action, A, b):
    from qpth.qp import QPFunction

    layer, none = QPFunction(verbose=-1, check_Q_spd=False), torch.empty(0).double()
    Q = torch.eye(action.shape[1]).double()
    return torch_job(lambda q, G, h: layer(Q, q, G, h, none, none), -action, *with_box(A, b))


def cvxpylayers(action, A, b):
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    u, parameters = cp.Variable(A.shape[2]), [cp.Parameter(array.shape[1:]) for array in (action, A, b)]
    constraints = [parameters[1] @ u <= parameters[2], u <= 1, u >= -1]
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(u - parameters[0])), constraints), parameters, [u])
    one_thread = {"n_jobs_forward": 1, "n_jobs_backward": 1}
    return torch_job(lambda *inputs: layer(*inputs, solver_args=one_thread)[0], action, A, b)


PEERS = {layer.__name__: layer for layer in (moreau, elastiqp, elastiqp_torch, proxsuite, qpax, qpth, cvxpylayers)}
