"""The way out of deadlock: before the projection, each violated row pushes the action to one side.

The push is the row's own correction, turned a right angle in each agent's inputs. All agents turn the same
way, so a head-on pair passes and a ring becomes a roundabout. At an obstacle, which does not give way, a
tenth of that breaks the tie and leaves the side to the policy. `kernels.sidestep` is the compiled form.
"""

import torch
from torch import Tensor

from ..solver import SparseRows
from .kernels import OWN_SIDESTEP
from .program import Constraints


def sidestepped(action: Tensor, constraints: Constraints, m: int, strength: float) -> Tensor:
    """For a flat batch of actions whose agents have m inputs each."""
    A, *others = constraints
    values = torch.as_tensor(A.values if type(A) is SparseRows else A)
    columns = torch.as_tensor(A.columns) if type(A) is SparseRows else torch.arange(m).expand(values.shape)
    b, low, high = map(torch.as_tensor, others)
    start, places = action.to("cpu", torch.float64), columns.flatten(1)

    def at_rows(table: Tensor) -> Tensor:
        return table.gather(1, places).view(values.shape)

    excess = ((values * at_rows(start.clamp(low, high))).sum(dim=2) - b).relu()
    squares = (values**2).sum(dim=2)
    corrections = (-values * (excess / torch.where(squares > 0, squares, 1.0))[..., None]).unflatten(2, (-1, m))
    weights = torch.diag(torch.arange(1, m, dtype=torch.float64).rsqrt(), 1)
    width = at_rows(high - low)
    pushes = (corrections @ (weights - weights.T)).flatten(2).clamp(-width, width)
    if type(A) is not SparseRows:
        return start.add(pushes.sum(dim=1), alpha=strength * OWN_SIDESTEP)
    alone = columns[..., :1] == columns[..., -m:][..., :1]
    return start.scatter_add(1, places, strength * torch.where(alone, OWN_SIDESTEP * pushes, pushes).flatten(1))
