"""Load tasks of EleutherAI's lm-evaluation-harness, and read the texts that they ask about."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from framework.system.errors import UserError, first_line


def load_tasks(names: Sequence[str], key: str) -> tuple[Any, dict[str, Any]]:
    """The harness's manager, and what it has loaded. `key` is the flag or the config key that has named the tasks."""
    try:
        from lm_eval.tasks import TaskManager
    except ImportError:
        raise UserError(
            f"{key} needs lm-evaluation-harness. Run `pip install lm-eval`, or install the extra [harness]."
        ) from None
    # The harness loads a task from its file, but a group only by name, from a folder that it has indexed.
    folders = [Path(name).parent for name in names if _group_in(Path(name))]
    names = [_group_in(Path(name)) or name for name in names]
    # Indexing its own thousands of tasks takes a while.
    manager = TaskManager(include_path=folders, include_defaults=not all(Path(name).is_file() for name in names))
    for name in names:
        if not Path(name).is_file() and name not in manager.all_tasks:
            near = difflib.get_close_matches(name, manager.all_tasks, 1)
            hint = f"Did you mean '{near[0]}'?" if near else "`lm-eval ls tasks` lists the tasks."
            raise UserError(f"{key}: '{name}' is neither a task of the harness nor a YAML file. {hint}")
    try:
        return manager, manager.load(list(names))
    except (OSError, KeyError, ValueError) as error:
        raise UserError(f"{key}: cannot load {', '.join(names)}: {first_line(error)}") from None


def task_texts(name: str, key: str) -> Iterator[str]:
    """Each question with its answer, and the fields that it is made of, since a copy lacks the prompt's own words."""
    for task in load_tasks([name], key)[1]["tasks"].values():
        for doc in task.eval_docs:
            parts = [task.doc_to_text(doc), task.doc_to_target(doc)]
            yield (asked := " ".join(part for part in parts if isinstance(part, str)))
            # In a task such as WinoGrande the choices are the questions, and the text is the number of one.
            fields = (value for value in doc.values() if isinstance(value, str))
            yield from (value for value in fields if value.strip() in asked or not isinstance(parts[0], str))


def _group_in(file: Path) -> str | None:
    """The name of the group that `file` defines, if it is such a file."""
    found = file.is_file() and re.search(r"""(?m)^group: *["']?([^\s"']+)""", file.read_text(errors="replace"))
    return found[1] if found else None
