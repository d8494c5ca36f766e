"""A metric of all layers over time. Each layer is compared with its own median, since their sizes differ widely."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from framework.report.history import History, Series

TITLES = {
    "grad_norm": "Gradient norm",
    "update_norm": "Update norm",
    "weight_norm": "Weight norm",
    "activation_rms": "Activations, root mean square",
    "activation_max": "Activations, largest",
    "expert_imbalance": "Experts' imbalance",
    "expert_load_max": "Load of the busiest expert",
    "expert_load_min": "Load of the idlest expert",
}
SHADES = ("#2166ac", "#4393c3", "#92c5de", "#d1e5f0", "#f4f4f2", "#fddbc7", "#f4a582", "#d6604d", "#b2182b")
RATIOS = ("1/4", "1/2", "0.7", "0.9", "1", "1.1", "1.4", "2", "4")
"""Each shade starts at this ratio to the median, counted from the middle."""
NOT_FINITE = "#1c232d"
_EDGES = (1 / 4, 1 / 2, 0.7, 0.9, 1.1, 1.4, 2, 4)
_COLUMNS = 120


@dataclass(frozen=True)
class HeatMap:
    title: str
    layers: list[tuple[str, float]]
    """Each with its median, from the top row to the bottom one."""
    first_step: int
    last_step: int
    columns: int
    paths: dict[str, str]
    """The outline of the cells of each color, in units of cells."""
    stages: list[float]
    """Where the stages begin, in columns."""


def heat_maps(run: History) -> list[HeatMap]:
    by_metric: dict[str, dict[str, Series]] = defaultdict(dict)
    for key, series in run.series.items():
        if key.startswith("layers/"):
            layer, _, metric = key.removeprefix("layers/").rpartition("/")
            by_metric[metric][layer] = series
    stages = [event["step"] for event in run.events["stage"]]
    titles = TITLES | {metric: metric for metric in by_metric if metric not in TITLES}
    return [_heat_map(title, by_metric[metric], stages) for metric, title in titles.items() if metric in by_metric]


def _heat_map(title: str, layers: dict[str, Series], stages: list[int]) -> HeatMap:
    steps = np.unique(np.concatenate([series.steps for series in layers.values()]))
    columns = min(len(steps), _COLUMNS)
    medians, paths = [], defaultdict[str, str](str)
    for row, series in enumerate(layers.values()):
        finite = np.isfinite(series.values)
        medians.append(median := float(np.median(series.values[finite])) if finite.any() else 0.0)
        ratios = series.values / median if median else np.where(series.values > 0, np.inf, 1)
        # A cell that covers several rows shows the one that is furthest out, so that a spike stays visible.
        distances = np.where(finite, np.digitize(ratios, _EDGES) - len(SHADES) // 2, len(SHADES))
        cells, order = np.zeros(columns, int), np.argsort(abs(distances + 0.1), kind="stable")
        cells[np.searchsorted(steps, series.steps[order]) * columns // len(steps)] = distances[order]
        for distance, alike in groupby(enumerate(cells.tolist()), lambda cell: cell[1]):
            (first, _), *rest = alike
            color = NOT_FINITE if distance == len(SHADES) else SHADES[distance + len(SHADES) // 2]
            paths[color] += f"M{first} {row}h{len(rest) + 1}v1H{first}z"
    places = [
        float(np.searchsorted(steps, step)) * columns / len(steps) for step in stages if steps[0] < step <= steps[-1]
    ]
    return HeatMap(
        title, list(zip(layers, medians, strict=True)), int(steps[0]), int(steps[-1]), columns, dict(paths), places
    )
