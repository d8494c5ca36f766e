"""The tensors' index in checkpoints of version 1, which lists every slice with a checksum of its own.

A tensor's entry has `slices`, each as [file, offset, length, checksum]. A file has no table of checksums, and only its
header, which no checksum covers, says where each slice lies.
"""

import json
from itertools import accumulate
from typing import Any

Tree = dict[str, Any]


def migrate_index(
    names: list[str], files: list[Any], tensors: Tree, layouts: list[Any]
) -> tuple[list[Tree], Tree, list[Any]]:
    """A manifest's `files`, `tensors` and `layouts`, as a reader takes them. `names` are those of the files.

    A migrated file's entry lists its slices, for `locate_slices`.
    """
    if "slices" not in next(iter(tensors.values()), {}):
        return files, tensors, layouts
    files = [{"name": name, "slices": []} for name in names]
    numbers: dict[tuple[tuple[int, ...], ...], int] = {}
    migrated = {}
    for tensor, (key, entry) in enumerate(tensors.items()):
        for file, _, length, checksum in entry["slices"]:
            files[file]["slices"].append((tensor, key, entry["dtype"], length, checksum))
        layout = numbers.setdefault(tuple(tuple(each[:3]) for each in entry["slices"]), len(numbers))
        migrated[key] = {"shape": entry["shape"], "dtype": entry["dtype"], "layouts": [layout]}
    return files, migrated, list(numbers)


def locate_slices(file: Tree, header: bytes) -> tuple[list[int], bytes, dict[int, int]] | None:
    """The bounds of a migrated file's slices, their checksums, and where each tensor's starts, by its number.

    It is None for any other file. A header that disagrees with the manifest raises ValueError.
    """
    if "slices" not in file:
        return None
    starts, spans = {}, []
    try:
        listed = json.loads(header[8:])
        found = [(listed[key]["dtype"], *map(int, listed[key]["data_offsets"])) for _, key, *_ in file["slices"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError("its header does not list the manifest's tensors") from None
    for (tensor, _, dtype, length, checksum), (found_dtype, start, stop) in zip(file["slices"], found, strict=True):
        if (found_dtype, stop - start) != (dtype, length * _item_bytes(dtype)):
            raise ValueError("its header does not agree with the manifest")
        starts[tensor] = start
        if length:
            spans.append((start, stop - start, checksum))
    spans.sort()
    edges = [0, *accumulate(size for _, size, _ in spans)]
    if [start for start, _, _ in spans] != edges[:-1]:
        raise ValueError("its header does not agree with the manifest")
    return edges, bytes.fromhex("".join(checksum for _, _, checksum in spans)), starts


def _item_bytes(dtype: str) -> int:
    """safetensors names each type but BOOL for its bits."""
    return 1 if dtype == "BOOL" else int(dtype.lstrip("BFIU")) // 8
