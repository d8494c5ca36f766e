"""Scoring a model with EleutherAI's lm-evaluation-harness."""

import copy
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from framework.model.loss.micro_batch import MicroBatch
from framework.model.loss.model_call import ModelCall
from framework.system.errors import UserError, first_line
from framework.system.logs import suppress_log
from framework.system.patching import replaced


class Harness:
    """Loads the tasks at once, so that a mistake in them comes before the model is loaded."""

    def __init__(self, names: Sequence[str], key: str) -> None:
        """`key` is the flag or the config key that has named the tasks."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise UserError(
                f"{key} needs lm-evaluation-harness. Run `pip install lm-eval`, or install the extra [harness]."
            ) from None
        self._key = key
        # The harness loads a task from its file, but a group only by name, from a folder that it has indexed.
        folders = [Path(name).parent for name in names if _group_in(Path(name))]
        names = [_group_in(Path(name)) or name for name in names]
        # Indexing its own thousands of tasks takes a while.
        self._manager = TaskManager(include_path=folders, include_defaults=not all(Path(n).is_file() for n in names))
        for name in names:
            if not Path(name).is_file() and name not in self._manager.all_tasks:
                near = difflib.get_close_matches(name, self._manager.all_tasks, 1)
                hint = f"Did you mean '{near[0]}'?" if near else "`lm-eval ls tasks` lists the tasks."
                raise UserError(f"{key}: '{name}' is neither a task of the harness nor a YAML file. {hint}")
        try:
            self._tasks = self._manager.load(list(names))
        except (OSError, KeyError, ValueError) as error:
            raise UserError(f"{key}: cannot load {', '.join(names)}: {first_line(error)}") from None
        for name, task in self._tasks["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UserError(f"{key}: {name} runs code that the model writes. Use `lm-eval` itself on an export.")

    def check_generation(self, window: int, *, can_generate: bool) -> None:
        """Refuse a task that generates text if the model cannot, or if that text would fill the `window`."""
        from lm_eval.models.utils import normalize_gen_kwargs

        for name, task in self._tasks["tasks"].items():
            if task.OUTPUT_TYPE != "generate_until":
                continue
            if not can_generate:
                raise UserError(f"{self._key}: {name} generates text, which needs a transformers model")
            if (length := normalize_gen_kwargs(task.config.generation_kwargs or {})["max_gen_toks"]) >= window:
                raise UserError(
                    f"{self._key}: {name} generates up to {length:,} tokens, which leaves no room for its prompt in a "
                    f"data.seq_len of {window:,}. Lower the task's max_gen_toks, or leave it out."
                )

    def score(self, scorer: Any, **options: Any) -> dict[str, float]:
        """Each figure as `tasks/TASK/METRIC`. `options` are those of the harness's `simple_evaluate`."""
        from lm_eval import evaluator

        # It would run git and pip, for seconds, to describe the machine in results that are not kept.
        with (
            replaced(evaluator, "get_git_commit_hash", lambda: None),
            replaced(evaluator, "add_env_info", lambda _: None),
        ):
            results = evaluator.simple_evaluate(
                scorer, tasks=self._roots(), task_manager=self._manager, log_samples=False, **options
            )
        return {
            f"tasks/{task}/{key.removesuffix(',none')}": float(value)
            for task, figures in results["results"].items()
            for key, value in figures.items()
            if "," in key and isinstance(value, int | float)
        }

    def _roots(self) -> list[Any]:
        """The loaded tasks and groups that are in no group."""
        members = {name for names in self._tasks["group_map"].values() for name in names}
        return [item for name, item in (self._tasks["tasks"] | self._tasks["groups"]).items() if name not in members]


def scorer_of(call: ModelCall, tokenizer: Any, device: torch.device, window: int | None, batch_size: int) -> Any:
    """The harness's wrapper for a model, which answers its requests."""
    from lm_eval.models.huggingface import HFLM

    # It would warn that it is given a model and not a name.
    suppress_log("lm_eval.models.huggingface", "^(`pretrained` model kwarg|Passed an already-initialized)")
    tokenizer = copy.deepcopy(tokenizer)  # It may be given a padding token.
    model = _AsTransformers(call, device)
    return HFLM(model, backend="causal", tokenizer=tokenizer, max_length=window, batch_size=batch_size)


def _group_in(file: Path) -> str | None:
    """The name of the group that `file` defines, if it is such a file."""
    found = file.is_file() and re.search(r"""(?m)^group: *["']?([^\s"']+)""", file.read_text(errors="replace"))
    return found[1] if found else None


class _AsTransformers:
    """As much of a transformers model as the harness needs. It would tie the weights of a real one anew."""

    def __init__(self, call: ModelCall, device: torch.device) -> None:
        self._call, self.device = call, device
        self.config = call.model.config if call.is_transformers else PreTrainedConfig()

    def __call__(self, ids: Tensor) -> Any:
        return self._call(MicroBatch.unlabelled(ids))

    def generate(self, **arguments: Any) -> Any:
        return self._call.model.generate(**arguments, synced_gpus=False)  # type: ignore[operator]
