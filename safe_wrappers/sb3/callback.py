"""Curves for violations, interventions and statuses."""

from collections import Counter

from stable_baselines3.common.callbacks import BaseCallback

from ..status import Status
from .policy import SafePolicy


class SafetyLogger(BaseCallback):
    """Records `safety/*` and `status/*` with the model's logger, from the `info` of every step.

    Args:
        violations: The count to go on from.
        window: The least number of steps over which shares are taken.

    Attributes:
        violations: Steps so far with a positive `info["cost"]`.
    """

    def __init__(self, violations: int = 0, window: int = 1000) -> None:
        super().__init__()
        self.violations, self._window = violations, window
        self._statuses: Counter[int] = Counter()

    def _on_step(self) -> bool:
        infos = self.locals["infos"]
        self.violations += sum(info.get("cost", 0) > 0 for info in infos)
        self._statuses.update([info.get("filter_status", Status.UNCHANGED) for info in infos])
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("safety/violations", self.violations)
        if (steps := self._statuses.total()) >= self._window:
            self.logger.record("safety/interventions", 1 - self._statuses[Status.UNCHANGED] / steps)
            for status in Status:
                self.logger.record(f"status/{status.name.lower()}", self._statuses[status] / steps)
            if isinstance(self.model.policy, SafePolicy):
                self.logger.record("train/correction_loss", self.model.policy.correction_loss)
            self._statuses.clear()
