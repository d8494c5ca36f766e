"""The process-wide switches that choose the kernels of fp32 matmuls."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

_FP32_ERROR = 1e-5
"""A matmul in fp32 has a thirtieth of this relative error, and one in TF32 or bf16 has thirty times as much or more."""
_SHAPE_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")
"""torch and oneDNN each keep kernels for 1,024 shapes. With experts, whose shapes vary, that is a gigabyte."""
_LONG_ROWS = 512
"""Attention on shorter rows is made of products so small that oneDNN takes up to six times as long as MKL."""


def exact_matmuls() -> AbstractContextManager[None]:
    """Within this, fp32 does not mean TF32."""
    return _precision("highest")


@contextmanager
def fast_matmuls(device: torch.device, *, tf32: bool = False) -> Iterator[None]:
    """Within this, fp32 matmuls take the device's fastest kernels that do not round, or that round to `tf32`."""
    wants_onednn = device.type == "cpu" and _mkl_is_slow()
    for name in _SHAPE_CACHES if wants_onednn else ():
        os.environ.setdefault(name, "128")
    if wants_onednn and _onednn_keeps_fp32():
        with _precision("medium"), _short_attention_in_mkl():
            yield
    else:
        with _precision("high" if tf32 and device.type == "cuda" else "highest"):
            yield


@contextmanager
def _precision(precision: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@cache
def _mkl_is_slow() -> bool:
    """MKL, torch's default, leaves the AVX-512 of AMD's processors unused. oneDNN is twice as fast there."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _onednn_keeps_fp32() -> bool:
    """torch's switch for oneDNN, "medium", is also a permission to round to bf16, which some processors use."""
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with _precision("medium"):
        product = left @ right.T
    return bool(torch.dist(product, left.double() @ right.double().T) < _FP32_ERROR * product.norm())


@contextmanager
def _short_attention_in_mkl() -> Iterator[None]:
    """The switch is turned around attention's kernels themselves, since compiled blocks call those too."""

    def attend(kernel: Any, keys: Any, rows: torch.Tensor, *others: Any, **named: Any) -> Any:
        with exact_matmuls() if rows.shape[-2] < _LONG_ROWS else nullcontext():
            return kernel.call_boxed(keys, rows, *others, **named)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("_scaled_dot_product_flash_attention_for_cpu" + end for end in ("", "_backward")):
            with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
                own = partial(attend, torch.library.get_kernel(f"aten::{name}", "CPU"))
                library.impl(name, own, "CPU", with_keyset=True, allow_override=True)
        yield
