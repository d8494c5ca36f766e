"""Two steps of the real Trainer on the null GPU: python benchmarks/rehearse.py CONFIG [key=value ...] --gpus N

One process plays rank 0 of N H100s, on made-up text. It prints what the second step asks of the GPU. These are counts,
and no timings: docs/rehearsal.md says what they show and what they cannot.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from null_gpu import environment

STEPS = 2


class Measured(BaseException):
    """It ends the job without the save that a stop would make."""


def rehearse(source: str, overrides: list[str]) -> dict[str, Any]:
    import torch
    from null_counts import counts, not_counted
    from null_gpu.made_up import made_up

    from framework import Callback, Trainer, load_config
    from framework.engine.graphs import GraphRunner
    from framework.training import setup

    assemble, kept, figures = setup.assemble, {}, {}

    def assemble_and_keep(prepared: Any, engine: Any, *arguments: Any, **named: Any) -> Any:
        kept.update(engine=engine, assembled=assemble(prepared, engine, *arguments, **named))
        return kept["assembled"]

    class Measuring(Callback):
        def on_start(self, run: Any) -> None:
            self._before = counts()

        def on_step(self, run: Any) -> None:
            if run.state.updates < run.step:
                sys.exit(f"error: step {run.step} was skipped, so there is nothing to count")
            before, self._before = self._before, counts()
            if run.step == STEPS:
                figures.update(
                    _figures(kept["assembled"], {name: self._before[name] - before[name] for name in before})
                )
                raise Measured
            # This drops any CUDA graphs. A replay allocates nothing, so only a new recording shows what it uses.
            kept["engine"].reconfigure(kept["engine"].config)
            torch.cuda.reset_peak_memory_stats()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(setup, "assemble", assemble_and_keep),
        patch.object(GraphRunner, "_graph_for", not_counted()(GraphRunner._graph_for)),  # It records once for a shape.
        suppress(Measured),
    ):
        config, tokenizer = made_up(load_config(source, overrides), Path(folder))
        Trainer(config, tokenizer=tokenizer, callbacks=[Measuring()]).train()
    return figures or sys.exit(f"error: the run ends before step {STEPS}")


def _figures(assembled: Any, counts: dict[str, int]) -> dict[str, Any]:
    import torch

    spec, data, run, speedups = assembled
    stage = spec.stage(data.schedule.timeline.stage_of(run.step))
    compiled, blocks = speedups.compilation.count(run.model) if speedups.compilation else (0, len(stage.cost.blocks))
    tokens = stage.config.train.global_batch_size * stage.cost.seq_len
    return {
        "torch": torch.__version__,
        "layout": str(stage.engine),
        "isolated": run.state.isolated,
        "blocks": blocks,
        "compiled_blocks": compiled,
        "not_compiled": speedups.not_compiled,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "estimate_bytes": stage.engine.memory.total,
        **counts,
        "model_flops": stage.cost.flops_per_token * tokens // run.world_size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file, or the name of a recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.gpus < 1:
        parser.error("--gpus must be at least 1")
    if "NULL_GPU_ALONE" not in os.environ:
        job = {"RANK": "0", "WORLD_SIZE": str(arguments.gpus), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
        os.environ |= {"NULL_GPU_ALONE": "1"} | (job if arguments.gpus > 1 else {})
        environment.enter(sys.argv)

    from framework.system.errors import Failure

    try:
        with redirect_stdout(sys.stderr):
            figures = rehearse(arguments.config, arguments.overrides)
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_status)
    lines = (f"{name:16} {value:,}" if type(value) is int else f"{name:16} {value}" for name, value in figures.items())
    print(json.dumps(figures) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
