"""Watching which operators a step runs."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from framework import Callback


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


class During(Callback):
    """Enters `context` for all of one step."""

    def __init__(self, step, context):
        self.step, self.context = step, context

    def on_step(self, run):
        if run.step == self.step - 1:
            self.context.__enter__()
        elif run.step == self.step:
            self.context.__exit__(None, None, None)
