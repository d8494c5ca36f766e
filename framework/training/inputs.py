"""The objects that a user may pass to the Trainer in place of parts of the config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from framework.config import Config
from framework.model.building.architecture import has_tokenizer
from framework.model.tokenizer import build_tokenizer, complete_tokenizer


@dataclass(frozen=True)
class UserInputs:
    model: nn.Module | None = None
    tokenizer: Any = None
    train_data: Any = None
    eval_data: Any = None
    accelerator: Any = None

    def __post_init__(self) -> None:
        model = self.model
        if not (model is None or isinstance(model, nn.Module)):
            raise TypeError(f"model is a {type(model).__name__}: pass a torch module, or name one in model.pretrained")
        if isinstance(self.tokenizer, str):
            raise TypeError("tokenizer is a str: pass a transformers tokenizer, or name one in tokenizer.pretrained")
        if isinstance(self.train_data, str | Path) or isinstance(self.eval_data, str | Path):
            raise TypeError("train_data and eval_data take datasets: name files in data.sources")

    def get_tokenizer(self, config: Config, saved: Path | None) -> Any:
        """The one that was passed, or else the config's, or else that of the model that was passed.

        It is None if the user brings token ids and names no tokenizer. `saved` is as for `build_tokenizer`.
        """
        if self.tokenizer is not None:
            return complete_tokenizer(self.tokenizer, config, saved)
        if config.tokenizer.pretrained or config.tokenizer.train:
            return build_tokenizer(config, saved)
        name, brings_ids = getattr(self.model, "name_or_path", None), self.train_data is not None
        if name and not (brings_ids and Path(name).is_dir() and not has_tokenizer(Path(name))):
            config = config.model_copy(update={"tokenizer": config.tokenizer.model_copy(update={"pretrained": name})})
        elif brings_ids and not (config.model.pretrained or isinstance(config.model.config, str)):
            return None
        return build_tokenizer(config, saved)
