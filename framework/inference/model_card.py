"""The README.md of a model on the hub, written from its run. Of a path or a URL it shows only the last part."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from framework.config import Config
from framework.data.prepare.chat import map_texts
from framework.data.sources.listing import is_hub
from framework.logs import escape_control_chars
from framework.storage.jsonl import JsonlFile, Row
from framework.storage.run_folder import RunFolder

_SETTINGS: dict[str, Any] = {
    "run": {"seed"},
    "model": {"pretrained", "config", "factory", "overrides", "width", "base_width", "zero_init", "lora", "freeze"},
    "tokenizer": {"pretrained", "train"},
    "data": {"seq_len", "stages", "packing", "isolate_documents", "fim"},
    "train": {"duration", "global_batch_size", "precision", "z_loss", "stages", "loss"},
    "optimizer": True,
    "schedule": True,
}
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_RESULT = re.compile(r"train/loss|eval/.*(loss|perplexity|bits_per_byte)|tasks/(?!.*_stderr).*")


def model_card(
    repository: str,
    config: Config,
    provenance: Row,
    run: RunFolder,
    branches: Mapping[str, Row],
    *,
    is_adapter: bool,
) -> str:
    """`provenance` is the export's training.json, and `branches` has that of each milestone."""
    base = config.model.pretrained
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["pretrain-framework"],
        base_model=base if base and _public(base) == base and "/" in base else None,
        datasets=[each.path for each in config.data.sources if is_hub(each) and _public(each.path) == each.path]
        or None,
    )
    step, averaged = provenance["step"], len(provenance["checkpoints"])
    words = f" ({round(provenance['words']):,} words)" if provenance["words"] else ""
    summary = (
        f"This causal language model was trained with pretrain-framework, for {step:,} steps on "
        f"{provenance['tokens']:,} tokens{words}. {_beginning(config, run)}"
    )
    summary += (
        f" It is the mean of {averaged} checkpoints, and the results are of the last alone." if averaged > 1 else ""
    )
    sources = [
        [
            _code(_public(name)),
            _code(_public(source.path)),
            "By its size" if source.weight is None else f"{source.weight:g}",
        ]
        for name, source in config.data.training_sources.items()
    ]
    milestones = [[_code(name), f"{each['step']:,}", f"{each['tokens']:,}"] for name, each in branches.items()]
    sections = {
        "Data": _table(["Source", "Path", "Weight"], sources) or "The data was passed in Python.",
        "Results": _table(["Metric", "Value", "At step"], _results(run.metrics, step)),
        "Settings": _settings(config),
        "Branches with earlier steps": _table(["Revision", "Step", "Tokens"], milestones),
    }
    body = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"---\n{metadata.to_yaml()}\n---", f"# {repository.rpartition('/')[2]}", summary, *body]) + "\n"


def _beginning(config: Config, run: RunFolder) -> str:
    if imported := next((event["step"] for event in run.events if event["event"] == "import"), None):
        return (
            f"Another trainer took the first {imported:,} of those steps. The data and the settings below are of the "
            "later ones, and the counts assume them for all."
        )
    if config.run.init_from and config.run.init_weights_only:
        return "It began with the weights of another run, whose training is not counted here."
    if config.run.init_from:
        return (
            "The first of those steps are of a run that it branched from, which may have had other data and settings."
        )
    base = config.model.pretrained
    return (
        f"It began as {_code(_public(base))}."
        if base
        else ""
        if config.model.factory
        else "It began with fresh weights."
    )


def _results(metrics: JsonlFile, step: int) -> list[list[str]]:
    latest = {
        name: [_code(name), f"{value:.4f}", f"{row['step']:,}"]
        for row in metrics
        if row["step"] <= step
        for name, value in row.items()
        if value is not None and _RESULT.fullmatch(name)
    }
    return list(latest.values())


def _settings(config: Config) -> str:
    tree = map_texts(_public, config.model_dump(mode="json", include=_SETTINGS, exclude_none=True))
    tree = {
        section: {key: value for key, value in keys.items() if value not in ([], {})} for section, keys in tree.items()
    }
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    fence = "``" + _longer_backticks(text)
    return f"{fence}yaml\n{text}{fence}"


def _public(text: str) -> str:
    is_place = "/" in text and (not _HUB_ID.fullmatch(text) or os.path.isdir(text.partition("/")[0]))
    return text.partition("?")[0].rstrip("/").rpartition("/")[2] if is_place else text


def _code(text: str) -> str:
    """The user's text as inline code that a table can hold, in which no markup has an effect."""
    ticks, text = _longer_backticks(text), " ".join(escape_control_chars(text).split()).replace("|", "\\|")
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _longer_backticks(text: str) -> str:
    return "`" + max(re.findall("`+", text), default="")


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) if rows else ""
