"""Tries a backbone on one row, to see whether its result depends on the padding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from leantrainer.base.trees import as_it_is_now, flattened, is_array
from leantrainer.packing.backbone_calls import BackboneCall, Part
from leantrainer.schedule.probes import DiffersError, Probe


def _probe_of(
    module: nn.Module, forward: Any, call: BackboneCall
) -> tuple[Probe, Callable[[Any], Any]]:
    probe = Probe(module, [tensor for _, tensor in call.tensors])
    return probe, lambda arguments: probe.run(lambda: forward(**as_it_is_now(arguments)))


def check_padding(
    module: nn.Module, forward: Any, call: BackboneCall, row: int, length: int
) -> list[int | None]:
    """Compares a row with and without its padding. Returns each output's axis of tokens."""
    probe, run = _probe_of(module, forward, call)
    mask = call.arguments["attention_mask"]
    padded, refilled, cut = (call.cut(Part([row], end)) for end in (None, None, length))
    tokens = mask[row, :length].nonzero()[:, 0]
    main = next(refilled[name] for name, item in call.tensors if item is call.main)
    main.detach()[:, length:] = main.detach()[:, torch.arange(length, mask.shape[1]) % length]
    outputs = (flattened(run(arguments)) for arguments in (padded, refilled, cut))
    axes: list[int | None] = []
    for expected, other, found in zip(*outputs, strict=True):
        sizes = zip(expected.shape, found.shape, strict=True) if is_array(found) else ()
        changed = {axis: pair for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
        axes.append(axis := next(iter(changed), None))
        if axis is not None and changed == {axis: (mask.shape[1], length)}:
            expected, other, found = (
                side.index_select(axis, tokens.to(side.device)) for side in (expected, other, found)
            )
        if is_array(found) and len(found) != 1:
            raise DiffersError
        probe.compare(expected, found)
        probe.compare_unread(expected, other)
    return axes


def check_masked_states(
    module: nn.Module, forward: Any, call: BackboneCall, states: str, mask: str
) -> None:
    """A decoder must ignore the encoder's states where their mask says so."""
    probe, run = _probe_of(module, forward, call)
    row = int(call.arguments[mask].sum(1).argmin())
    arguments, noisy = (call.cut(Part([row])) for _ in range(2))
    hidden = arguments[mask][..., None] == 0
    noisy[states] = torch.where(hidden, 1 - noisy[states].flip(-1), noisy[states])
    probe.compare_unread(*(flattened(run(side))[0] for side in (arguments, noisy)))
