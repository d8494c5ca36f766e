"""TensorBoard, which drops the steps that a resume or a rollback takes again."""

from typing import Any

from accelerate.tracking import TensorBoardTracker

from framework.config.schema import Config
from framework.storage.jsonl import Row, finite_values


class TensorBoardLog:
    def __init__(self, config: Config) -> None:
        self._folder = config.log_dir
        self._tracker: Any = None

    def rewind(self, first: int) -> None:
        """Make it drop the steps from `first` on."""
        self.close()
        self._tracker = TensorBoardTracker("tensorboard", self._folder, purge_step=first)
        self._tracker.start()

    def log(self, row: Row) -> None:
        self._tracker.log(finite_values(row), step=row["step"])

    def log_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        # Indented, since TensorBoard renders text as Markdown.
        texts = {f"samples/{n}": "    " + "".join(sample).replace("\n", "\n    ") for n, sample in enumerate(samples)}
        self._tracker.log(texts, step=step)

    def close(self, *, failed: bool = False) -> None:
        tracker, self._tracker = self._tracker, None
        if writer := getattr(tracker, "writer", None):
            writer.close()
