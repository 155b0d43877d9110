"""Curves for violations, interventions and statuses."""

from collections import Counter
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from ..status import Status
from .policy import SafePolicy


class SafetyLogger(BaseCallback):
    """Records `safety/*`, `status/*` and `interventions/margin_*` with the model's logger, from each step's `info`.

    Args:
        violations: The count to go on from.
        window: The least number of steps over which shares are taken.

    Attributes:
        violations: Steps so far, of each agent, with a positive `info["cost"]`.
    """

    def __init__(self, violations: int = 0, window: int = 1000) -> None:
        super().__init__()
        self.violations, self._window = violations, window
        self._statuses, self._stalled = np.zeros(len(Status), int), 0
        self._margins = Counter[int]()

    def _on_step(self) -> bool:
        infos = self.locals["infos"]

        def gathered(key: str) -> Any:
            return np.array([info.get(key, 0) for info in infos]).ravel()

        self.violations += int(np.count_nonzero(gathered("cost") > 0))
        self._statuses += np.bincount(gathered("filter_status").astype(int), minlength=len(Status))
        self._stalled += int(np.count_nonzero(gathered("filter_stalled")))
        if infos and "filter_margin" in infos[0]:
            margins, counts = np.unique(gathered("filter_margin"), return_counts=True)
            self._margins.update(dict(zip(margins.tolist(), counts.tolist(), strict=True)))
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("safety/violations", self.violations)
        if (steps := self._statuses.sum()) >= self._window:
            self.logger.record("safety/interventions", 1 - self._statuses[Status.UNCHANGED] / steps)
            self.logger.record("safety/stalled", self._stalled / steps)
            for status in Status:
                self.logger.record(f"status/{status.name.lower()}", self._statuses[status] / steps)
            for margin in sorted(self._margins.keys() - {-1}):
                share, self._margins[margin] = self._margins[margin] / steps, 0
                self.logger.record(f"interventions/margin_{margin}", share, exclude="stdout")
            if isinstance(self.model.policy, SafePolicy):
                self.logger.record("train/correction_loss", self.model.policy.correction_loss)
            self._statuses[:] = self._stalled = 0
