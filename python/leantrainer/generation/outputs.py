"""Joins what the parts of a generation gave into the output of the whole batch."""

from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from leantrainer.base.trees import combined
from leantrainer.compat.generation import CACHE_NAMES, fill_token
from leantrainer.generation.calls import GenerateCall

_NO_BEAM = -1


class AbsentCache:
    """Takes the place of the cache that did not fit. None would pass for an empty one."""

    def _refuse(self, *_: object) -> NoReturn:
        raise torch.OutOfMemoryError(
            "This generation ran out of memory and was split into parts, so the cache of its whole "
            "batch does not exist. To go on from a cache, generate fewer rows in each call."
        )

    __len__ = __iter__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # copy, pickle and notebooks look for their own methods
            raise AttributeError(name)
        self._refuse()


class Part(NamedTuple):
    rows: range
    steps: int
    kind: type  # of the output
    fields: dict[str, Any]

    @classmethod
    def of(cls, rows: range, steps: int, output: Any) -> "Part":
        """It holds no cache, whose room the next part needs."""
        given = {"sequences": output} if isinstance(output, Tensor) else output
        fields = {k: AbsentCache() if k in CACHE_NAMES else v for k, v in given.items()}
        return cls(rows, steps, type(output), fields)


def _padded(pieces: list[Tensor], value: int) -> Tensor:
    width = max(piece.shape[1] for piece in pieces)
    return torch.cat([F.pad(piece, (0, width - piece.shape[1]), value=value) for piece in pieces])


def _stacked(*pieces: Tensor | None) -> Tensor | None:
    tensors = [piece for piece in pieces if piece is not None]
    return torch.cat(tensors) if tensors else None


def _joined_field(name: str, parts: list[Part], call: GenerateCall) -> Any:
    pieces = [part.fields.pop(name) for part in parts]
    if name in CACHE_NAMES:
        return pieces[0]
    if name == "sequences":
        return _padded(pieces, fill_token(call.config))
    if name == "beam_indices":  # they count the beams of the whole batch
        for piece, part in zip(pieces, parts, strict=True):
            piece += (piece != _NO_BEAM) * part.rows.start * call.config.num_beams
        return _padded(pieces, _NO_BEAM)
    if name.startswith("encoder_"):  # they have an entry for each prompt, not for each sample
        whole = combined(_stacked, *pieces)
        return tuple(None if layer is None else layer[:: call.samples] for layer in whole)
    if not isinstance(pieces[0], tuple):
        return _stacked(*pieces)
    steps = list(zip(*pieces, strict=True))
    pieces.clear()  # so that only one step's scores exist twice
    return tuple(combined(_stacked, *steps.pop(0)) for _ in range(len(steps)))


def joined(parts: list[Part], call: GenerateCall) -> Any:
    """It empties the parts."""
    parts = sorted(parts, key=lambda part: part.rows.start)
    fields = {name: _joined_field(name, parts, call) for name in list(parts[0].fields)}
    return fields["sequences"] if issubclass(parts[0].kind, Tensor) else parts[0].kind(**fields)
