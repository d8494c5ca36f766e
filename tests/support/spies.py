"""Watching which operators a step runs."""

import re
from collections import Counter

import torch
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework import Callback


class KeptForBackward(Callback):
    """Measures the `bytes` that a module kept for the backward pass, in its last call in training."""

    def __init__(self, name):
        self.name, self._sizes = name, {}

    def on_start(self, run):
        hooks = torch.autograd.graph.saved_tensors_hooks(self._note, lambda tensor: tensor)

        def enter(module, _):
            if module.training:
                self._sizes.clear()
            hooks.__enter__()

        module = run.model.get_submodule(self.name)
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *_: hooks.__exit__())

    def _note(self, tensor):
        self._sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    @property
    def bytes(self):
        return sum(self._sizes.values())


class Operators(TorchDispatchMode):
    """Records each operator's name, arguments and result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator.overloadpacket.__name__, args, result))
        return result

    @property
    def counts(self):
        return Counter(name for name, _, _ in self.calls)

    @property
    def casts(self):
        """Copies from one type into another."""
        pairs = [(args[0], result) for name, args, result in self.calls if name == "_to_copy"]
        pairs += [args[:2] for name, args, _ in self.calls if name == "copy_" and isinstance(args[1], torch.Tensor)]
        return sum(one.dtype != other.dtype for one, other in pairs)


class Traffic(TorchDispatchMode):
    """Adds up the bytes that this rank's collectives send, were each of them a ring."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = str(operator)
        if "c10d" in name and not re.search("wait|wrap", name):
            group = (
                args[-1] if isinstance(args[-1], str) else next(a for a in args if isinstance(a, torch.ScriptObject))
            )
            size = (_resolve_process_group(group) if isinstance(group, str) else ProcessGroup.unbox(group)).size()
            payload = max(each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor))
            times = 2 if re.search("all_?reduce", name) else size if "all_gather_into" in name else 1
            self.bytes += times * payload * (size - 1) / size
        return operator(*args, **(kwargs or {}))


class During(Callback):
    """Enters `context` for all of one step."""

    def __init__(self, step, context):
        self.step, self.context = step, context

    def on_step(self, run):
        if run.step == self.step - 1:
            self.context.__enter__()
        elif run.step == self.step:
            self.context.__exit__(None, None, None)
