"""The way out of deadlock: before the projection, each violated row pushes the action to one side.

The push is the row's own correction, turned a right angle in each agent's inputs. All agents turn the same
way, so a head-on pair passes and a ring becomes a roundabout. At an obstacle, which does not give way, a
tenth of that breaks the tie and leaves the side to the policy.
"""

import torch
from torch import Tensor

from ..solver import SparseRows

AT_OBSTACLES = 0.1


def sidestepped(
    action: Tensor, A: Tensor | SparseRows, b: Tensor, low: Tensor, high: Tensor, strength: float
) -> Tensor:
    """For one action or a batch. Sparse rows span the inputs of two agents, or those of one agent twice."""
    if isinstance(A, Tensor):
        each = pushes(A.shape[-1], A, b, *(values[..., None, :] for values in (action, low, high)))
        return action + strength * AT_OBSTACLES * each.sum(dim=-2)
    places = A.columns.flatten(-2)
    gathered = (values.gather(-1, places).view(A.values.shape) for values in (action, low, high))
    m = A.values.shape[-1] // 2
    shares = torch.where(A.columns[..., :1] == A.columns[..., m : m + 1], A.values.new_tensor(AT_OBSTACLES), 1.0)
    return action.scatter_add(-1, places, (strength * shares * pushes(m, A.values, b, *gathered)).flatten(-2))


def pushes(m: int, A: Tensor, b: Tensor, action: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Each row's, on the inputs that it spans, of which each agent has m."""
    excess, squares = ((A * action.clamp(low, high)).sum(dim=-1) - b).relu(), (A * A).sum(dim=-1)
    corrections: Tensor = (-A * (excess / torch.where(squares > 0, squares, 1.0))[..., None]).unflatten(-1, (-1, m))
    turn = torch.diag(torch.arange(1, m, dtype=torch.float64).rsqrt(), 1)
    return (corrections @ (turn - turn.T)).flatten(-2).clamp(low - high, high - low)


def push_of_row(m: int, row: Tensor) -> Tensor:
    """A formula for a swarm's kernel. It takes A, the action and the two bounds, for 2m inputs, and then b."""
    return pushes(m, row[: 2 * m], row[-1], *row[2 * m : -1].chunk(3))
