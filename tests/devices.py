"""A stand-in for a GPU. It computes on the CPU, but keeps CUDA's rules on mixing devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map

CUDA = torch.device("cuda", 0)
# These take a CPU tensor beside one on the device: an index, or data to copy.
MAY_MIX = {"__getitem__", "copy_", "new_tensor", "view_as", "expand_as", "backward"}


def is_on_device(x):
    return getattr(x, "_on_device", False)


def names_device(x):
    return isinstance(x, torch.device) or (isinstance(x, str) and x[:4] in ("cpu", "cuda"))


class PretendCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and is_on_device(args[0]):
            answers = {"device": CUDA, "is_cpu": False, "is_cuda": True}
            if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name == "device":
            return function(*args, **kwargs)
        given = tree_flatten((args, kwargs))[0]
        tensors = [x for x in given if isinstance(x, Tensor)]
        is_there = self._destination(name, args, given, tensors)

        args, kwargs = tree_map(lambda x: "cpu" if names_device(x) else x, (args, kwargs))
        result = function(*args, **kwargs)
        if (
            name in ("to", "cpu", "as_tensor")
            and result is args[0]
            and is_on_device(result) != is_there
        ):
            result = result.clone()
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Tensor):
                x._on_device = is_there
        return result

    def _destination(self, name, args, given, tensors):
        if named := [x for x in given if names_device(x)]:
            return torch.device(named[0]).type == "cuda"
        if name in ("cpu", "to"):
            return name == "to" and is_on_device(tensors[-1])
        if not any(map(is_on_device, tensors)):
            return False
        is_mixed = any(x.ndim and not is_on_device(x) for x in tensors)
        if name == "__setitem__" and is_on_device(args[0]):  # CPU indices will do, but no data
            is_mixed = isinstance(args[2], Tensor) and args[2].ndim and not is_on_device(args[2])
        elif name in MAY_MIX:
            is_mixed = name == "__getitem__" and not is_on_device(args[0])
        if is_mixed or name in ("numpy", "__array__"):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        return is_on_device(args[0]) if name in MAY_MIX else True
