"""What the rest of the library needs to know of a streamed weight."""

from collections.abc import Iterable

from torch import Tensor


class Streamed(Tensor):
    """A weight, or a view of one, whose values come to the device when an operation uses them."""

    @property
    def edit_count(self) -> int:
        """Unlike a version, it also counts the edits that go through `.data`."""
        raise NotImplementedError


def edit_counts(weights: Iterable[Tensor]) -> list[int]:
    return [weight.edit_count for weight in weights if isinstance(weight, Streamed)]
