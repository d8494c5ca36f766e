"""All that needs a GPU, the most valuable first: python benchmarks/gpu.py [PART ...] [--out FOLDER]

Each part takes under 10 minutes on an H100 with 16 cores, and writes to FOLDER/PART.txt as it goes.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 590


def parts(out: Path) -> dict[str, list[str]]:
    race, workers = ["benchmarks/speed.py", "--turns=5", f"--out={out}"], min(14, os.cpu_count() or 1)
    return {
        "tests": ["-m", "pytest", "-v", "-m", "gpu", f"-n={workers}", "--tb=short", "tests/gpu"],
        "135m": [*race, "135m-gpu"],
        "1b": [*race, "1b"],
        "1b-options": [*race, "1b-options"],
        "fp8": ["benchmarks/fp8.py"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts(Path())))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    arguments = parser.parse_args()
    known, failed = parts(out := arguments.out.resolve()), []
    if unknown := set(arguments.parts) - known.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here")
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or known:
        print(f"Running {name}, into {out / name}.txt", flush=True)
        with (out / f"{name}.txt").open("w") as file:
            command = ["timeout", str(PART_SECONDS), sys.executable, "-u", *known[name]]
            if subprocess.run(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, check=False).returncode:
                failed.append(name)
    sys.exit(f"These parts failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
