"""The README.md of a pushed model. Of a path or a URL, it shows only the last part."""

import re
from collections.abc import Mapping

import yaml
from huggingface_hub import ModelCardData

from framework.checkpoint.manifest import Checkpoint
from framework.config import Config
from framework.export.provenance import public_config
from framework.migration.formats import with_settings
from framework.system.jsonl import JsonlFile, Row
from framework.system.logs import escape_control_chars
from framework.system.run_folder import RunFolder

_RESULT = re.compile(r"train/loss|eval/.*(loss|perplexity|bits_per_byte)|tasks/(?!.*_stderr).*")


def model_card(
    repository: str,
    checkpoint: Checkpoint,
    provenance: Row,
    run: RunFolder,
    branches: Mapping[str, Row],
    *,
    is_adapter: bool,
) -> str:
    """A model's README.md. `provenance` is its training.json, and `branches` has that of each milestone."""
    config, latest = checkpoint.config, public_config(checkpoint)
    own = with_settings(provenance, latest, run.events)
    base = latest["settings"]["model"].get("pretrained")
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["pretrain-framework"],
        base_model=base if base and "/" in base else None,
        datasets=[each["path"] for each in own["sources"] if each["on_hub"]] or None,
    )
    step, averaged = provenance["step"], len(provenance["checkpoints"])
    words = f" ({round(provenance['words']):,} words)" if provenance["words"] else ""
    summary = (
        f"This causal language model was trained with pretrain-framework, for {step:,} steps on "
        f"{provenance['tokens']:,} tokens{words}. {_beginning(config, base, run)}"
    )
    if averaged > 1:
        summary += f" It is the mean of {averaged} checkpoints, and the results are of the last alone."
    sources = [
        [_code(each["name"]), _code(each["path"]), "By its size" if each["weight"] is None else f"{each['weight']:g}"]
        for each in own["sources"]
    ]
    milestones = [[_code(name), f"{each['step']:,}", f"{each['tokens']:,}"] for name, each in branches.items()]
    sections = {
        "Data": own["settings"] and (_table(["Source", "Path", "Weight"], sources) or "The data was passed in Python."),
        "Results": _table(["Metric", "Value", "At step"], _results(run.metrics, step)),
        "Settings": own["settings"] and _settings(own["settings"]),
        "Branches with earlier steps": _table(["Revision", "Step", "Tokens"], milestones),
    }
    body = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"---\n{metadata.to_yaml()}\n---", f"# {repository.rpartition('/')[2]}", summary, *body]) + "\n"


def _beginning(config: Config, base: str | None, run: RunFolder) -> str:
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
    return f"It began as {_code(base)}." if base else "" if config.model.factory else "It began with fresh weights."


def _results(metrics: JsonlFile, step: int) -> list[list[str]]:
    latest = {
        name: [_code(name), f"{value:.4f}", f"{row['step']:,}"]
        for row in metrics
        if row["step"] <= step
        for name, value in row.items()
        if value is not None and _RESULT.fullmatch(name)
    }
    return list(latest.values())


def _settings(tree: Row) -> str:
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
    fence = "``" + _longer_backticks(text)
    return f"{fence}yaml\n{text}{fence}"


def _code(text: str) -> str:
    """The user's text as inline code that a table can hold, in which no markup has an effect."""
    ticks, text = _longer_backticks(text), " ".join(escape_control_chars(text).split()).replace("|", "\\|")
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _longer_backticks(text: str) -> str:
    return "`" + max(re.findall("`+", text), default="")


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) if rows else ""
