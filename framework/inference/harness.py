"""Scoring a model with EleutherAI's lm-evaluation-harness."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from framework.errors import UserError, first_line
from framework.inference.load import LoadedModel
from framework.inference.model_source import ModelSource
from framework.logs import suppress_log
from framework.model.loss.micro_batch import MicroBatch


class Harness:
    """Loads the tasks at once, so that a mistake in them comes before the model is loaded."""

    def __init__(self, names: Sequence[str]) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise UserError(
                '--tasks needs lm-evaluation-harness. In the project\'s folder, run: pip install -e ".[harness]"'
            ) from None
        # The harness loads a task from its file, but a group only by name, from a folder that it has indexed.
        folders = [Path(name).parent for name in names if _group_in(Path(name))]
        names = [_group_in(Path(name)) or name for name in names]
        # Indexing its own thousands of tasks takes a while.
        self._manager = TaskManager(include_path=folders, include_defaults=not all(Path(n).is_file() for n in names))
        for name in names:
            if not Path(name).is_file() and name not in self._manager.all_tasks:
                near = difflib.get_close_matches(name, self._manager.all_tasks, 1)
                hint = f"Did you mean '{near[0]}'?" if near else "`lm-eval ls tasks` lists the tasks."
                raise UserError(f"--tasks: '{name}' is neither a task of the harness nor a YAML file. {hint}")
        try:
            self._tasks = self._manager.load(list(names))
        except (OSError, KeyError, ValueError) as error:
            raise UserError(f"--tasks: cannot load {', '.join(names)}: {first_line(error)}") from None
        for name, task in self._tasks["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False):
                raise UserError(f"--tasks: {name} runs code that the model writes. Use `lm-eval` itself on an export.")

    def score(self, loaded: LoadedModel, source: ModelSource) -> dict[str, float]:
        """Each figure as `tasks/TASK/METRIC`."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        model = loaded.call.model if loaded.call.is_transformers else _AsTransformers(loaded)
        micro_batch = source.config.train.micro_batch_size
        knows_window = source.has_run or "data.seq_len" in source.overridden
        # It would warn that it is given a model and not a name.
        suppress_log("lm_eval.models.huggingface", "^(`pretrained` model kwarg|Passed an already-initialized)")
        scorer = HFLM(
            model,
            backend="causal",
            tokenizer=loaded.tokenizer,
            max_length=loaded.window if knows_window else None,
            batch_size=1 if micro_batch == "auto" else micro_batch,
        )
        results = simple_evaluate(scorer, tasks=self._roots(), task_manager=self._manager, log_samples=False)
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


def _group_in(file: Path) -> str | None:
    """The name of the group that `file` defines, if it is such a file."""
    found = file.is_file() and re.search(r"""(?m)^group: *["']?([^\s"']+)""", file.read_text(errors="replace"))
    return found[1] if found else None


class _AsTransformers:
    """A user's own module, with as much of a transformers model as the harness needs to score text."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._call, self.device, self.config = loaded.call, loaded.world.device, PreTrainedConfig()

    def __call__(self, ids: Tensor) -> Any:
        return self._call(MicroBatch.unlabelled(ids))

    def generate(self, **_: Any) -> None:
        raise UserError("--tasks: a task that generates text needs a transformers model, not your own module")
