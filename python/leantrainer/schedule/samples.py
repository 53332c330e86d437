"""Checks that a recomputation gave the first run's values, by a few of each.

The user's code may have changed anything in between, such as a function that it had patched.
"""

import torch
from torch import Tensor

from leantrainer.base.fingerprints import ordered_fingerprint

_WIDTH = 64
_TOLERANCE = 0.02  # the same kernels nearly always give the same bits, but atomics need not

ANOTHER_PATH = (
    "a layer computed something else when backward had to repeat it, so the gradients would be "
    "wrong. Keep whatever changes the model's forward pass, such as a patch, a mode or a cache of "
    "parametrizations, in force until backward is over, or lower the batch size"
)
EDITED_INPUT = (
    "an input of one of the model's layers was changed in place before backward, which has to "
    "repeat that layer. Change a copy, or lower the batch size"
)


def sample_of(tensor: Tensor) -> Tensor | None:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (is_plain and tensor.is_floating_point() and tensor.dim() and tensor.numel()):
        return None
    return tensor.detach()[(0,) * (tensor.dim() - 2)][..., :_WIDTH][-_WIDTH:].to(
        torch.float32, copy=True
    )


class SampleChecks:
    """Gathers one step's verdicts on their devices, so that only its end waits for them."""

    def __init__(self) -> None:
        self._verdicts: list[tuple[Tensor, str]] = []

    def compare(self, expected: Tensor, tensor: Tensor) -> None:
        if (found := sample_of(tensor)) is not None:
            differs = (found - expected).norm() > _TOLERANCE * expected.norm()
            self._verdicts.append((differs, ANOTHER_PATH))

    def compare_input(self, known: Tensor, tensor: Tensor) -> None:
        self._verdicts.append(((ordered_fingerprint(tensor) != known).any(), EDITED_INPUT))

    def raise_if_any_differed(self) -> None:
        verdicts, self._verdicts = self._verdicts, []
        flags = [differs.to(verdicts[0][0].device) for differs, _ in verdicts]
        if flags and True in (found := torch.stack(flags).tolist()):
            raise RuntimeError(verdicts[found.index(True)][1])
