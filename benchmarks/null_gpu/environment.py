"""Run Python on the null GPU: python benchmarks/null_gpu/environment.py -m pytest tests/gpu

The first call for a version of torch installs its CUDA build, of about 5 GB, beside this environment's own packages.
NULL_GPU_TORCH names the version, or is `newest`, which is as of that first call.
NULL_GPU_HOME names another folder for it.
"""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
OLDEST_TORCH = "2.11.0"
_SHADOWING = ("torch", "torch-*", "torchgen", "functorch", "triton", "triton-*", "nvidia", "cuda")
"""Only these take the place of the environment's own packages."""
_TOOLKIT = "nvidia/cu13"
_ENTRY_POINT = re.compile(r"\b(?:__cuda|cuda|cublas|nccl|cu(?!File))[A-Z]\w+")
_FOUND_BY_NAME = ("cuInit", "cuDeviceGetCount", "cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetLimit")


def enter(arguments: list[str]) -> NoReturn:
    """Replace this process with `python ARGUMENTS` on the null GPU."""
    if platform.machine() != "x86_64" or not shutil.which("gcc"):
        sys.exit("The null GPU needs Linux on x86-64, and gcc")
    if not find_spec("wrapt"):
        sys.exit("The null GPU needs the development dependencies. Run `make setup`.")
    version = os.environ.get("NULL_GPU_TORCH") or OLDEST_TORCH
    home = Path(os.environ.get("NULL_GPU_HOME") or Path(sys.prefix, "null-gpu")).resolve() / f"torch-{version}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            packages, runtime = _install_torch(version, home), _build_runtime(home)
        except (OSError, subprocess.SubprocessError) as error:
            sys.exit(f"The null GPU cannot be set up in {home}: {error}")
    own_path = filter(None, [os.environ.get("PYTHONPATH")])
    variables = {
        **dict.fromkeys(("NULL_GPU_RUNTIME", "LD_PRELOAD"), runtime),
        **dict.fromkeys(("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH"), runtime.parent),
        "CUDA_HOME": home / "wheels" / _TOOLKIT,
        "PYTHONPATH": os.pathsep.join(map(str, [HERE, packages, HERE.parents[1], *own_path])),
        # Kernels that were tuned without a clock must never reach a real run's caches.
        "TORCHINDUCTOR_CACHE_DIR": home / "inductor",
        "TRITON_CACHE_DIR": home / "triton",
        "TRITON_HOME": home,
        "TORCH_EXTENSIONS_DIR": home / "extensions",
        "PRETRAIN_CACHE": home / "cache",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TORCH_NCCL_RANKS_PER_ROOT": 2**30,  # Otherwise a large group waits for ids from its other ranks.
        "DS_ACCELERATOR": "cuda",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": 1,
        "WANDB_MODE": "offline",
    }
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {k: str(v) for k, v in variables.items()})


def _install_torch(version: str, home: Path) -> Path:
    """The folder for PYTHONPATH. It appears only once the installation is whole."""
    if not (packages := home / "packages").exists():
        print(f"Installing the CUDA build of torch ({version}) in {home}", file=sys.stderr, flush=True)
        wanted = "torch" if version == "newest" else f"torch==={version}"  # With ==, a local +cpu build would do.
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
        # DeepSpeed compiles its optimizers with nvcc, and runtime.c needs its headers.
        command = [*pip, "--target", home / "wheels", wanted, "cuda-toolkit[nvcc,cccl,crt,nvvm]"]
        subprocess.run(command, check=True, stdout=sys.stderr, timeout=1500)
        shutil.rmtree(draft := home / "draft", ignore_errors=True)
        draft.mkdir()
        for path in (path for pattern in _SHADOWING for path in (home / "wheels").glob(pattern)):
            (draft / path.name).symlink_to(path)
        draft.rename(packages)
    return packages


def _build_runtime(home: Path) -> Path:
    """Compile runtime.c, with a call that only succeeds for each entry point that torch or Triton needs beside it."""
    library, source, wheels = home / "lib/libcuda.so.1", HERE / "runtime.c", home / "wheels"
    built_from = library.with_name(source.name)
    if built_from.exists() and built_from.read_text() == source.read_text():
        return library
    shutil.rmtree(library.parent, ignore_errors=True)
    library.parent.mkdir()
    binaries = [wheels / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")]
    imported = subprocess.run(["nm", "-D", "-u", *binaries], check=True, capture_output=True, text=True, timeout=60)
    triton = wheels / "triton/backends/nvidia"
    mentions = imported.stdout + (triton / "driver.c").read_text() + (triton / "driver.py").read_text()
    names = sorted({*_ENTRY_POINT.findall(mentions), *_FOUND_BY_NAME})
    rest = library.with_name("rest.c")
    rest.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names))
    options = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{wheels / _TOOLKIT / 'include'}"]
    subprocess.run(["gcc", *options, source, rest, "-o", library, "-ldl"], check=True, timeout=120)
    for name in ("cuda", "cudart", "cublas", "curand"):  # What Triton's and DeepSpeed's builds link to.
        library.with_name(f"lib{name}.so").symlink_to(library.name)
    shutil.copy(source, built_from)
    return library


if __name__ == "__main__":
    enter(sys.argv[1:])
