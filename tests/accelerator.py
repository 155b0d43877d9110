"""A stand-in for a GPU, where there is none: a device whose tensors refuse NumPy and refuse to mix with the CPU's.

Registering a device cannot be undone, so only a process of its own imports this.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.__future__.set_swap_module_params_on_conversion(True)  # so that optimizers follow a move, as they do to a GPU
DEVICE, aten = torch.device("standin:0"), torch.ops.aten
MAY_MIX = aten.copy_.default, aten.index.Tensor, aten.index_put_.default


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        return self.held.numpy().copy()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, *args, **kwargs or {})


def dispatch(func, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if func not in MAY_MIX and any(not isinstance(tensor, Remote) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    held, options = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
    result = func(*held, **options | ({"device": "cpu"} if "device" in options else {}))
    if func._schema.is_mutable:
        return None if result is None else kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, Remote, result) if stays else result


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.arange.default,
                aten.arange.start, aten.arange.start_step):  # fmt: skip
    library.impl(factory, lambda *args, factory=factory, **kwargs: dispatch(factory, *args, **kwargs), "PrivateUse1")
library.impl(
    "_copy_from", lambda source, target, wait=False: dispatch(aten.copy_.default, target, source), "PrivateUse1"
)
