"""Copying a system, and sending it to another process. Only what the user gave travels; machine code does not."""

import copy
import io
import pickle
import sys
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import numpy as np
from torch import Tensor

from .._runtime.lock import locked


class Portable:
    """A copy is built when it is first used, since its functions may refer to an object that is still being copied."""

    def _arguments(self) -> dict[str, Any]:
        """The constructor's."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        # cloudpickle takes lambdas as they are, and so keeps what they share with the rest of its load.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("cloudpickle"):
            return {"arguments": self._unpacked()}
        return {"arguments": cloudpickle.dumps(self._unpacked())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._unbuilt = state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Functions are copied too, and the copies read the same tensors as the rest of what is being copied."""
        twin = memo[id(self)] = object.__new__(type(self))
        shared, file = list[Any](), io.BytesIO()

        class Sharing(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, Tensor | np.ndarray) and id(value) not in memo:
                    return None
                shared.append(copy.deepcopy(value, memo))
                return len(shared) - 1

        class Shared(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return shared[index]

        Sharing(file).dump(self._unpacked())
        twin.__setstate__({"arguments": Shared(io.BytesIO(file.getvalue())).load()})
        return twin

    @locked
    def _unpacked(self) -> dict[str, Any]:
        if "_unbuilt" not in vars(self):
            return self._arguments()
        arguments = self._unbuilt["arguments"]
        return dict(pickle.loads(arguments) if isinstance(arguments, bytes) else arguments)

    if not TYPE_CHECKING:

        @locked
        def __getattr__(self, name):
            if "_unbuilt" in vars(self) and not name.startswith("__"):
                built = type(self)(**self._unpacked())
                vars(self).update(vars(built))
                del self._unbuilt
            return object.__getattribute__(self, name)
