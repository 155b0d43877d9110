"""A model that an environment reports in `info`, one state at a time. docs/own-environment.md lists the keys.

A row needs only a margin's Lie derivatives. So they are the state of a small system of their own, whose
rows are those of the environment, and both barriers work on it unchanged.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Floats

KEYS = ("f", "g", "h0", "grad_h0", "grad_Lf_h0")
REPORTS_NEED_NO_GUARD = (
    "A model from info describes the present state only, so the guard cannot look ahead, and nothing is "
    "promised. Pass guard=False to use the rows alone, or describe the dynamics with sw.System."
)


@dataclass(frozen=True)
class Reports:
    """The drift of the system whose state is (h, Lf h, Lf Lf h, Lg h, Lg Lf h), for margins h and m inputs.

    Attributes:
        direct: For each margin, whether an action appears in its first derivative.
    """

    m: int
    direct: tuple[bool, ...]

    @staticmethod
    def of(info: Mapping[str, Any]) -> "Reports":
        _, pushes = _derivatives(info)
        return Reports(pushes.shape[2], tuple(_acts(info, pushes).tolist()))

    @property
    def size(self) -> int:
        return len(self.direct) * (3 + 2 * self.m)

    def state(self, info: Mapping[str, Any]) -> Floats:
        rates, pushes = _derivatives(info)
        if pushes.shape[1:] != (len(self.direct), self.m):
            raise ValueError(
                f"info had {len(self.direct)} margins and {self.m} inputs, but now has {pushes.shape[1:]}."
            )
        if (late := _acts(info, pushes) > self.direct).any():
            raise ValueError(
                f"The action now appears in the rate of h0[{late.argmax()}], and did not in the first info. "
                "Build the filter on sw.reported_system(info), from an info in which it does."
            )
        return np.concatenate([rates.ravel(), pushes.ravel()])

    def __call__(self, x: Tensor) -> Tensor:
        k = len(self.direct)
        return torch.cat([x[k : 3 * k], torch.zeros(self.size - 2 * k)])

    def g(self, x: Tensor) -> Tensor:
        k = len(self.direct)
        first, second = x[3 * k :].reshape(2, k, self.m)
        first = torch.where(torch.tensor(self.direct)[:, None], first, 0.0)
        return torch.cat([first, second, torch.zeros(self.size - 2 * k, self.m)])

    def h0(self, x: Tensor) -> Tensor:
        return x[: len(self.direct)]


def _derivatives(info: Mapping[str, Any]) -> tuple[Floats, Floats]:
    """(3, k) and (2, k, m)."""
    if missing := [key for key in KEYS if key not in info]:
        raise ValueError(f"info lacks {', '.join(missing)}. Report {', '.join(KEYS)} from both reset and step.")
    f, g, h, *slopes = (np.asarray(info[key], np.float64) for key in KEYS)
    h, (first, second) = h.reshape(-1), map(np.atleast_2d, slopes)
    used = first.shape[-1]
    if not (f.ndim == 1 and g.ndim == 2 and len(g) == len(f) >= used and first.shape == second.shape == (len(h), used)):
        shapes = ", ".join(f"{key} {np.shape(info[key])}" for key in KEYS)
        raise ValueError(f"The shapes in info do not fit: {shapes}. Report (n,), (n, m), (k,), (k, n) and (k, n).")
    if f[used:].any() or g[used:].any():
        raise ValueError(f"The gradients in info cover {used} state entries, but later ones move. Cover them too.")
    gradients = np.array([first, second])
    return np.vstack([h, gradients @ f[:used]]), gradients @ g[:used]


def _acts(info: Mapping[str, Any], pushes: Floats) -> Any:
    """Terms that cancel in theory leave rounding behind, so compare Lg h with the size of its terms."""
    gradient = np.abs(np.atleast_2d(info["grad_h0"]))
    return (np.abs(pushes[0]) > 1e-6 * (gradient @ np.abs(info["g"])[: gradient.shape[1]])).any(axis=1)
