"""Two steps of the real Trainer on the null GPU: python benchmarks/rehearse.py CONFIG [key=value ...] --gpus N

One process plays rank 0 of N H100s, on made-up text. It prints what the second step asks of the GPU. These are counts,
and no timings: docs/rehearsal.md says what they show and what they cannot.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from null_gpu import environment

STEPS = 2


class Measured(BaseException):
    """It ends the job without the save that a stop would make."""


def rehearse(source: str, overrides: list[str], *, by_kernel: bool) -> dict[str, Any]:
    import torch
    from null_counts import Traffic, counts, not_counted
    from null_gpu.made_up import made_up

    from framework import Callback, Trainer, load_config
    from framework.engine.graphs import GraphRunner
    from framework.training.trainer import Setup

    build, kept, figures, traffic, watching = Setup.build, {}, {}, Traffic(), ExitStack()

    def build_and_keep(setup: Any, engine: Any, *arguments: Any, **named: Any) -> Any:
        run, reports = build(setup, engine, *arguments, **named)
        kept.update(setup=setup, engine=engine, run=run, reports=reports)
        return run, reports

    class Measuring(Callback):
        def on_start(self, run: Any) -> None:
            self._before = counts()

        def on_step(self, run: Any) -> None:
            if run.state.updates < run.step:
                sys.exit(f"error: step {run.step} was skipped, so there is nothing to count")
            before, self._before = self._before, counts()
            if run.step == STEPS:
                figures.update(_figures({name: self._before[name] - before[name] for name in before}, **kept))
                watching.close()
                if by_kernel:
                    kernels = {name: [count, traffic.bytes[name]] for name, count in traffic.launches.most_common()}
                    figures.update(
                        moved_bytes=traffic.bytes.total(), kernels={k: v for k, v in kernels.items() if any(v)}
                    )
                raise Measured
            # This drops any CUDA graphs. A replay allocates nothing, so only a new recording shows what it uses.
            kept["engine"].reconfigure(kept["engine"].config)
            torch.cuda.reset_peak_memory_stats()
            if by_kernel:
                watching.enter_context(traffic.with_compiled_kernels())

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Setup, "build", build_and_keep),
        patch.object(GraphRunner, "_graph_for", not_counted()(GraphRunner._graph_for)),  # It records once for a shape.
        patch(
            "framework.training.trainer.Profiling", Measuring
        ),  # A user's callback would make the engine watch for edits.
        suppress(Measured),
    ):
        config, tokenizer = made_up(
            load_config(source, overrides + ["model.cuda_graphs=false"] * by_kernel), Path(folder)
        )
        Trainer(config, tokenizer=tokenizer).train()
    return figures or sys.exit(f"error: the run ends before step {STEPS}")


def _figures(counts: dict[str, int], setup: Any, engine: Any, run: Any, reports: list[Any]) -> dict[str, Any]:
    import torch

    index = setup.data.schedule.timeline.stage_of(run.step)
    stage, cost = run.plan.stages[index], setup.planner.costs[index]
    compiled, blocks = reports[0].compilation.count(run.model) if reports else (0, len(cost.blocks))
    tokens = stage.global_batch_size * cost.seq_len
    return {
        "torch": torch.__version__,
        "layout": str(engine.config),
        "isolated": run.plan.isolated,
        "blocks": blocks,
        "compiled_blocks": compiled,
        "not_compiled": run.plan.not_compiled,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "estimate_bytes": stage.memory,
        **counts,
        "model_flops": stage.flops_per_token * tokens // run.world_size,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a YAML file, or the name of a recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument(
        "--kernels", action="store_true", help="also count launches and bytes by kernel, without graphs"
    )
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
            figures = rehearse(arguments.config, arguments.overrides, by_kernel=arguments.kernels)
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_status)
    lines = (f"{name:16} {value:,}" if type(value) is int else f"{name:16} {value}" for name, value in figures.items())
    print(json.dumps(figures) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
