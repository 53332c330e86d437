"""Sorts a batch's rows into a few groups by length, so that little of their padding is computed.

The groups follow from the lengths alone, never from a timing, so that a seeded run repeats.
"""

import torch
from torch import Tensor

from leantrainer.packing.backbone_calls import Part

_LEAST_SAVING = 0.2  # less is not worth a change in the dropout draws
_MULTIPLE = 8  # for tensor cores


def row_lengths(mask: Tensor) -> list[int]:
    """Up to each row's last token. An empty row attends to all its padding, and so keeps it."""
    return (mask.shape[1] - (mask != 0).flip(1).byte().argmax(1)).tolist()


def _tokens_in_a_call(device: torch.device, hidden: int) -> float:
    """What one more call costs, in tokens: the backbone reads every weight, and runs Python."""
    if device.type != "cuda":
        return 64 + 2e6 / hidden**2
    is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    return 256 + (16e8 if is_fast else 4e8) / hidden**2


def length_groups(lengths: list[int], padded: int, hidden: int, device: torch.device) -> list[Part]:
    """The cheapest groups, longest first, or none if they would save too little."""
    rows_by_length: dict[int, list[int]] = {}
    for row, length in enumerate(lengths):
        rows_by_length.setdefault(min(-(-length // _MULTIPLE) * _MULTIPLE, padded), []).append(row)
    ends = sorted(rows_by_length, reverse=True)
    call = _tokens_in_a_call(device, hidden)
    best: list[tuple[float, int]] = [
        (-call, 0)
    ]  # for the first n lengths: cost, last group's start
    for count in range(1, len(ends) + 1):
        rows, options = 0, []
        for start in reversed(range(count)):
            rows += len(rows_by_length[ends[start]])
            options.append((best[start][0] + call + rows * ends[start], start))
        best.append(min(options))
    if best[-1][0] > (1 - _LEAST_SAVING) * padded * len(lengths):
        return []
    groups, count = [], len(ends)
    while count:
        start = best[count][1]
        rows_in_group = sorted(row for end in ends[start:count] for row in rows_by_length[end])
        groups.append(Part(rows_in_group, ends[start]))
        count = start
    return groups[::-1]
