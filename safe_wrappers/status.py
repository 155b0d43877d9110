"""What a filter says about each action that it returns."""

from enum import IntEnum


class Status(IntEnum):
    """The outcome for one sample: `UNCHANGED`, `CORRECTED`, `RELAXED`, `UNCONVERGED`, `BACKUP` or `UNSAFE`.

    They count from 0, and where several apply, the later one wins.
    """

    UNCHANGED = 0
    """The action came back as it was."""
    CORRECTED = 1
    """The action was moved onto the barrier rows or into its bounds."""
    RELAXED = 2
    """The rows cannot all be met; the action has the least worst violation."""
    UNCONVERGED = 3
    """The solver stopped before it had proved its answer."""
    BACKUP = 4
    """The guard changed the action, and the new one is certified."""
    UNSAFE = 5
    """No action could be certified; this one best limits the harm."""


class UnsafeStateWarning(UserWarning):
    """An action is about to run without the guard's certificate."""


class ModelMismatchWarning(UserWarning):
    """A state has arrived further from the prediction than the model's `disturbance` allows."""


class SlowModelWarning(UserWarning):
    """A model cannot be compiled, so it runs in torch; or it has to be traced again and again."""


class StaleModelError(ValueError):
    """A value that a system's functions read has changed, in a way that its compiled code cannot follow."""
