"""What a process has asked of the null GPU so far."""

import ctypes
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_RUNTIME = ctypes.CDLL(os.environ["NULL_GPU_RUNTIME"])
_NAMES = ("launches", "host_waits", "sent_bytes", "flops")
_COUNTS = (ctypes.c_longlong * len(_NAMES)).in_dll(_RUNTIME, "null_counts")


def counts() -> dict[str, int]:
    """FLOPs are counted from the first call of this function on."""
    _count_flops()
    return dict(zip(_NAMES, _COUNTS, strict=True), compilations=counters["stats"]["unique_graphs"])


@contextmanager
def not_counted() -> Iterator[None]:
    before = list(_COUNTS)
    try:
        yield
    finally:
        _COUNTS[:] = before


class Traffic(TorchDispatchMode):
    """Within this, each kernel other than a matmul or attention counts the bytes of its arguments and its results.

    It also counts all launches by name. A graph's replay is not seen.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.launches = Counter[str](), Counter[str]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        if operator.namespace == "pretrain":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments, **named)
        launches, _, _, flops = _COUNTS
        result = operator(*arguments, **named)
        self.launches[name := operator.__name__] += _COUNTS[0] - launches
        if _COUNTS[3] == flops and (_COUNTS[0] > launches or name.startswith(_COPIES)):
            given = [*zip(operator._schema.arguments, arguments, strict=False)]
            written = [value for argument, value in given if argument.alias_info and argument.alias_info.is_write]
            read = (
                arguments[1:] if name.startswith(_OVERWRITING) else result if name.startswith(_PICKING) else arguments
            )
            is_scatter = name.startswith("index_add_")  # It reads its rows, and reads and writes as many.
            self.bytes[name] += 3 * _size(arguments[3]) if is_scatter else _size(read) + _size(written or result)
        return result

    @contextmanager
    def with_compiled_kernels(self) -> Iterator[None]:
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        run = CachingAutotuner.run

        def counted(kernel: Any, *arguments: Any, **named: Any) -> Any:
            name, given = (
                kernel.inductor_meta["kernel_name"],
                zip(kernel.triton_meta["signature"], arguments, strict=False),
            )
            self.bytes[name] += sum(_size(value) * (1 + key.startswith("in_out")) for key, value in given)
            self.launches[name] += 1
            return run(kernel, *arguments, **named)

        with patch.object(CachingAutotuner, "run", counted), self:
            yield


_COPIES = ("copy_", "clone", "zero_", "_to_copy")
_OVERWRITING = ("copy_", "zero", "fill_", "new_", "full", "_foreach_copy_")
_PICKING = ("embedding.", "index_select", "gather", "index.")


def _size(values: Any) -> int:
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda)
    return sum(
        each.element_size() * math.prod(n for n, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
    )


def _matmul_flops(left: str, right: str, named: dict[str, Any]) -> int:
    return 2 * named[left].numel() * named[right].shape[-1]


def _attention_flops(passes: int, named: dict[str, Any]) -> int:
    """As for `model_flops`: a causal kernel does half of a whole row's square, and its backward pass twice that."""
    keys = named.get("max_k") or named["key"].shape[1]
    is_causal = named.get("is_causal") or named.get("custom_mask_type") or named.get("window_size_right") == 0
    return passes * (2 if is_causal else 4) * named["query"].numel() * keys


_FLOPS: dict[str, Callable[[dict[str, Any]], int]] = {
    **dict.fromkeys(("mm", "bmm", "_scaled_mm", "_grouped_mm"), partial(_matmul_flops, "self", "mat2")),
    **dict.fromkeys(("addmm", "addmm_"), partial(_matmul_flops, "mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), partial(_matmul_flops, "batch1", "batch2")),
    **dict.fromkeys(("_flash_attention_forward", "_efficient_attention_forward"), partial(_attention_flops, 1)),
    **dict.fromkeys(("_flash_attention_backward", "_efficient_attention_backward"), partial(_attention_flops, 2)),
}


def watch_kernels(library: torch.library.Library, name: str, watch: Callable[[dict[str, Any]], None]) -> None:
    """Call `watch` with the arguments of each CUDA kernel of this name. A dispatch mode would turn compilation off."""
    packet = getattr(torch.ops.aten, name)
    for operator in (getattr(packet, overload) for overload in packet.overloads()):
        if operator.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
            with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
                library.impl(operator, _watched(operator, watch), "CUDA", with_keyset=True, allow_override=True)


def _watched(operator: Any, watch: Callable[[dict[str, Any]], None]) -> Callable[..., Any]:
    kernel, names = torch.library.get_kernel(operator, "CUDA"), [each.name for each in operator._schema.arguments]

    def call(keys: Any, *arguments: Any, **named: Any) -> Any:
        watch(dict(zip(names, arguments, strict=False)) | named)
        return kernel.call_boxed(keys, *arguments, **named)

    return call


@cache
def _count_flops() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name, flops in _FLOPS.items():
        watch_kernels(
            library, name, lambda named, flops=flops: _RUNTIME.null_add_flops(ctypes.c_longlong(flops(named)))
        )
    return library
