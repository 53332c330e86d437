"""Chooses the positions of a batch to compute, from its tokens on the host.

The choice follows from the batch alone, never from a timing, so that a seeded run repeats.
"""

import enum
import itertools
from typing import NamedTuple

import numpy as np
import torch

from leantrainer.packing.row_maps import Flags, Integers, Layout, RowMap

_LEAST_SHARE = 0.03  # of a pass. Less is lost again to moving the rows
_LAST_LAYER_SHARE = 0.8  # of its work, since keys and values are needed everywhere
# Seconds: a token's pass through a layer for each of width and width squared, and packing's own.
_TOKEN_COSTS = {"cpu": (1e-7, 9e-10), "cuda": (1.2e-9, 3.6e-12)}
_LAYER_COST, _CALL_COST = 8e-4, 6e-3
_ALWAYS_WORTH = 512  # tokens, whose memory counts too


class Saving(enum.Flag):
    """From the surest to the boldest."""

    NONE = 0
    TRAILING = enum.auto()  # padding after a row's last token
    ENCODER = enum.auto()  # the padding of the states that a decoder attends to
    INNER = enum.auto()  # padding before or between a row's tokens
    BESIDE = enum.auto()  # the same, although one of those positions is read, and so computed
    PREFIX = enum.auto()
    UNREAD = enum.auto()

    PADDING = TRAILING | INNER | BESIDE
    ALL = PADDING | ENCODER | PREFIX | UNREAD

    @property
    def boldest(self) -> "Saving":
        return Saving(1 << self.value.bit_length() >> 1)


class Tokens(NamedTuple):
    """What the host knows of one call. The arrays are [batch, length]."""

    shape: tuple[int, ...]
    is_real: Flags | None
    inputs: list[Integers]  # all that a position's state depends on, or none if that is unknown
    is_labelled: Flags | None  # a guess at what the loss will read, beside each row's two ends
    is_real_in_encoder: Flags | None


class Costs(NamedTuple):
    layers: int
    width: int
    device: torch.device

    def is_worth(self, saved: float, total: int, layers: int) -> bool:
        """Whether to save that many tokens in each of `layers`, at the cost of packing those."""
        linear, square = _TOKEN_COSTS["cpu" if self.device.type == "cpu" else "cuda"]
        gain = saved * layers * self.width * (linear + square * self.width)
        is_large = saved >= _ALWAYS_WORTH or gain >= _CALL_COST + layers * _LAYER_COST
        return is_large and saved * layers >= _LEAST_SHARE * total * self.layers


def _up_to_last(flags: Flags) -> Flags:
    return np.logical_or.accumulate(flags[:, ::-1], axis=1)[:, ::-1]


def _read_padding(is_real: Flags, is_labelled: Flags | None, is_causal: bool) -> Flags:
    """A pooler takes the first position, and a first label is predicted from the one before it."""
    is_read = np.zeros_like(is_real)
    if not is_causal:
        is_read[:, 0] = True
    elif is_labelled is not None:
        is_read[:, :-1] = (is_labelled & is_real)[:, 1:]
    return is_read & ~is_real


def _without_padding(
    tokens: Tokens, allowed: Saving, is_causal: bool
) -> tuple[Flags, Flags, Saving]:
    """Returns the positions to compute, those of them that rows may share, and what that saves.

    A padded position that sees no token may attend to its whole row, which is then kept.
    """
    is_real = tokens.is_real
    if is_real is None and is_causal and tokens.is_labelled is not None:
        is_real = _up_to_last(tokens.is_labelled)  # as for a decoder, which is given no mask
    if is_real is None:
        is_real = np.ones(tokens.shape, bool)
    beside = _read_padding(is_real, tokens.is_labelled, is_causal)
    rows_with = {
        Saving.TRAILING: ~is_real.all(1),
        Saving.INNER: (is_real != _up_to_last(is_real)).any(1),
        Saving.BESIDE: beside.any(1),
    }
    is_whole: Flags = np.asarray(~is_real.any(1))
    for saving, rows in rows_with.items():
        is_whole |= rows & (saving not in allowed)
    needed = is_real | beside | is_whole[:, None]
    taken = Saving.NONE
    for saving, rows in rows_with.items():
        if (rows & ~needed.all(1)).any():
            taken |= saving
    return needed, is_real | ~needed.all(1, keepdims=True), taken


def _with_shared_prefixes(own: RowMap, inputs: list[Integers], may_share: Flags) -> RowMap:
    """Sorted, each row shares most with the row before it."""
    columns = np.stack([*inputs, own.is_computed, may_share], -1)
    order = sorted(range(len(columns)), key=lambda row: columns[row].tobytes())
    agree = (columns[order[1:]] == columns[order[:-1]]).all(-1) & may_share[order[1:]]
    lengths = np.logical_and.accumulate(agree, axis=1).sum(1)
    if lengths.sum() <= _LEAST_SHARE * len(own):
        return own
    identities = own.identities.copy()
    for (earlier, row), length in zip(itertools.pairwise(order), lengths, strict=True):
        identities[row, :length] = identities[earlier, :length]
    return RowMap(identities)


def _read(own: RowMap, is_labelled: Flags, is_causal: bool) -> Flags:
    is_read, computed = is_labelled.copy(), own.is_computed
    if is_causal:
        is_read[:, :-1] |= is_labelled[:, 1:]
    rows = np.arange(len(is_read))
    is_read[rows, computed.argmax(1)] = is_read[rows, -1 - computed[:, ::-1].argmax(1)] = True
    return np.isin(own.rows, own.rows[is_read]) & computed


def may_save(tokens: Tokens) -> bool:
    """A quick look, which spares a full batch the making of a layout."""
    masks = (tokens.is_real, tokens.is_real_in_encoder, tokens.is_labelled)
    if any(mask is not None and not mask[:, 1:].all() for mask in masks):
        return True
    shortest = int(_LEAST_SHARE * tokens.shape[1]) + 1
    starts = zip(*(map(bytes, each[:, :shortest]) for each in tokens.inputs), strict=True)
    return 0 < len(set(starts)) < tokens.shape[0]


def choose_layout(
    tokens: Tokens, allowed: Saving, is_causal: bool, costs: Costs | None
) -> tuple[Layout, Saving]:
    """Takes each allowed saving that is worth its cost. Without `costs`, all of them are."""
    total = int(np.prod(tokens.shape))

    def is_worth(saved: float, layers: int = 0) -> bool:
        return saved > 0 and (not costs or costs.is_worth(saved, total, layers or costs.layers))

    needed, may_share, taken = _without_padding(tokens, allowed, is_causal)
    own = RowMap.of(needed)
    if Saving.PREFIX in allowed and is_causal and tokens.inputs:
        shared = _with_shared_prefixes(own, tokens.inputs, may_share)
        if len(own) - len(shared) > _LEAST_SHARE * len(own):
            own, taken = shared, taken | Saving.PREFIX
    saved: float = total - len(own)
    encoder = None
    if (is_real := tokens.is_real_in_encoder) is not None:
        is_whole = ~is_real.any(1, keepdims=True) | (Saving.ENCODER not in allowed)
        encoder = RowMap.of(is_real | is_whole)
        if not encoder.saves_nothing:
            saved += (is_real.size - len(encoder)) / 6  # two of a layer's twelve or more products
            taken |= Saving.ENCODER
    if taken and not is_worth(saved):
        return choose_layout(tokens, allowed & Saving.UNREAD, is_causal, costs)
    is_read = None
    if Saving.UNREAD in allowed and tokens.is_labelled is not None:
        guess = _read(own, tokens.is_labelled, is_causal)
        if is_worth(_LAST_LAYER_SHARE * (len(own) - guess.flat[own.sources].sum()), layers=1):
            is_read, taken = guess, taken | Saving.UNREAD
    return Layout(own, encoder, is_read, is_causal), taken
