"""Other ways to differentiate a swarm's projection, and a policy that holds one in place of our filter.

Each gets what ours does: only the rows that can bind, with the same buffer and the same sidestep. It has no guard.
"""

import torch

from safe_wrappers.filters.base import SWARM_SIDESTEP
from safe_wrappers.filters.sidestep import sidestepped
from safe_wrappers.sb3 import SharedPolicy

ADMM_STEPS, RHO, RELAXATION = 50, 1.0, 1.6


def unrolled_admm(action, A, b):
    """OSQP's iteration (Stellato et al., 2020) for a dense QP, with autograd through every step."""
    normal = (1 + RHO) * _eye(A) + RHO * A.mT @ A
    inverse, k = torch.cholesky_inverse(torch.linalg.cholesky(normal)), b.shape[1]
    lower = torch.cat([torch.full_like(b, -torch.inf), -torch.ones_like(action)], dim=1)
    upper = torch.cat([b, torch.ones_like(action)], dim=1)
    z = torch.cat([(A @ action[..., None])[..., 0], action], dim=1).clamp(lower, upper)
    dual = torch.zeros_like(z)
    for _ in range(ADMM_STEPS):
        target = RHO * (z - dual)
        u = ((action + target[:, k:])[:, None] + target[:, None, :k] @ A) @ inverse
        dual = dual + z.lerp(torch.cat([u @ A.mT, u], dim=2)[:, 0], RELAXATION)
        z = dual.clamp(lower, upper)
        dual = dual - z
    return u[:, 0]


def elastiqp(action, A, b):
    from elastiqp.torch import solve

    return solve(_eye(A), -action, *_with_box(A, b), 1e3).x


def moreau(action, A, b):
    from layers import moreau_solver

    ones = torch.ones_like(action)
    values, offsets = torch.cat([A.flatten(1), ones, -ones], dim=1), torch.cat([b, ones, ones], dim=1)
    return moreau_solver(*A.shape).solve(ones, values, -action, offsets).x.reshape(action.shape)


def qpth(action, A, b):
    from qpth.qp import QPFunction

    none = torch.empty(0).to(A)
    return QPFunction(verbose=-1, check_Q_spd=False)(_eye(A), -action, *_with_box(A, b), none, none)


def _eye(A):
    return torch.eye(A.shape[2]).to(A)


def _with_box(A, b):
    box = torch.cat([_eye(A), -_eye(A)]).expand(len(A), -1, -1)
    return torch.cat([A, box], dim=1), torch.cat([b, torch.ones(box.shape[:2])], dim=1)


class LayerPolicy(SharedPolicy):
    def __init__(self, *spaces, filter, layer, **options):
        self.filter, self.layer = filter, layer
        super().__init__(*spaces, **options)

    def act(self, obs, *, explores):
        raw = super().act(obs, explores=explores)[0]
        (rows, b), flat = self.filter.rows(obs["state"]), raw.flatten(1)
        limit = torch.ones(flat.shape, dtype=b.dtype)
        turned = sidestepped(flat.double(), rows, b, -limit, limit, SWARM_SIDESTEP)
        A = torch.zeros(*b.shape, flat.shape[1], dtype=b.dtype).scatter_add(2, rows.columns, rows.values)
        length = torch.linalg.vector_norm(rows.values, dim=2)
        length, b = torch.where(length > 0, length, 1.0), torch.where(length > 0, b, 1.0)
        action = self.layer(turned, A / length[..., None], b / length) if b.numel() else turned
        action = action.nan_to_num().clamp(-1, 1).view_as(raw).to(raw)
        return action, action, self.correction_weight * (raw - action.detach()).square().sum(dim=-1).mean()
