"""A replay as the terminal shows it, and as JSON."""

import json
import math
import shlex
from dataclasses import asdict
from typing import Any

from framework.config.loading import parse_config
from framework.data.provenance import Origin
from framework.replay.recompute import Replay
from framework.run.compatibility import overrides_for_sibling
from framework.system.formatting import table
from framework.system.redaction import redact

_SHOWN = 5
_LAYER_COLUMNS = ("grad_norm", "grad_norm_growth", "update_norm", "activation_rms", "activation_max")


def as_json_text(replay: Replay) -> str:
    step, difference = replay.record.step, replay.comparison.first_difference
    figures = {
        "step": step,
        "loss": replay.losses[step],
        "matches": replay.matches,
        "first_difference": difference and asdict(difference),
        "checkpoint": replay.checkpoint and str(replay.checkpoint),
        "skip_steps": _skips(replay),
        "layers": replay.layers,
        "documents": [asdict(document) for document in replay.documents],
    }
    return json.dumps(_for_json(figures), indent=1)


def _for_json(value: Any) -> Any:
    """The value with its URLs redacted, and with None for each number that is not finite."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    if isinstance(value, str):
        return redact(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_text(replay: Replay) -> str:
    return "\n\n".join(filter(None, [_verdict(replay), _layers(replay), _documents(replay), _advice(replay)]))


def _verdict(replay: Replay) -> str:
    step, losses, comparison = replay.record.step, replay.losses, replay.comparison
    before = f", after {losses[step - 1]:.4f} at step {step - 1:,}" if step - 1 in losses else ""
    lines = [f"Step {step:,} has the loss {losses[step]:.4f}{before}."]
    if (difference := comparison.first_difference) and replay.changes:
        lines.append("The replay cannot be compared with the log, because the config has changed between checkpoints:")
        lines += [f"  {change}" for change in replay.changes]
    elif difference:
        lines += [
            f"The replay does not match the log. At step {difference.step:,} the run logged {difference.metric} "
            f"{difference.logged:.6g}, and the replay gives {difference.replayed:.6g}.",
            "If your code and the config are unchanged, suspect the hardware, and run `pretrain doctor` on its nodes.",
            "Dropout also differs, unless the micro-batch is the run's own.",
        ]
    elif replay.matches:
        closeness = "bit for bit" if comparison.is_exact else "up to rounding"
        lines.append(
            f"The replay matches the log {closeness}, so suspect the data or the config, and not the hardware."
        )
    else:
        lines.append("The log has no row that covers this step, so there is nothing to compare it with.")
    previous_row = max((row["step"] for row in replay.record.rows if row["step"] < step), default=0)
    in_row = {at: loss for at, loss in losses.items() if at > previous_row and math.isfinite(loss)}
    if (worst := max(in_row, key=in_row.__getitem__, default=step)) != step:
        lines.append(f"Of the steps in its row of the log, step {worst:,} has the highest loss, {losses[worst]:.4f}.")
    return "\n".join(lines)


def _layers(replay: Replay) -> str:
    rows = [
        [layer["name"], *("" if layer.get(key) is None else f"{layer[key]:.4g}" for key in _LAYER_COLUMNS)]
        for layer in replay.layers[:_SHOWN]
    ]
    return table(["layer", *_LAYER_COLUMNS], rows, left={0}) if rows else ""


def _documents(replay: Replay) -> str:
    rows = [
        [
            f"{each.loss:.3f}",
            f"{each.tokens:,}",
            each.source,
            str(Origin(each.file, each.line, each.document, each.token)),
            f"{each.text[:40]!r}",
        ]
        for each in replay.documents[:_SHOWN]
    ]
    if rows and not any(math.isfinite(each.loss) for each in replay.documents):
        return "No document has a finite loss, so the weights were damaged before this step. Replay an earlier one."
    heading = f"The documents that add most to the loss, of {len(replay.documents):,}:"
    return f"{heading}\n{table(['loss', 'tokens', 'source', 'from', 'text'], rows, left={2, 3, 4})}" if rows else ""


def _skips(replay: Replay) -> list[list[int]]:
    record = replay.record
    stated = [(first, last) for first, last in parse_config(record.config).train.skip_steps if last > record.step]
    return [list(each) for each in sorted({*record.skips, *stated, (record.step, record.step)})]


def _advice(replay: Replay) -> str:
    """A skip takes effect only in a job that starts before it."""
    folder, start = replay.record.folder, replay.checkpoint
    config = parse_config(replay.record.config, [f"run.dir={json.dumps(str(folder.path.resolve()))}"])
    words = [str(folder.config), *overrides_for_sibling(config, "-skipped"), f"train.skip_steps={_skips(replay)}"]
    words += [f"run.init_from={start}"] if start else []
    words += ["run.init_weights_only=false"] if start and replay.record.config["run"]["init_weights_only"] else []
    return f"To train on without this batch, in a new folder:\n  pretrain run {shlex.join(words)}"
