"""What the rest of the library needs to know of a streamed weight."""

from collections.abc import Iterable

from torch import Tensor


class Streamed(Tensor):
    """A weight, or a view of one, whose values come to the device when an operation uses them."""

    @property
    def edit_count(self) -> int:
        """Unlike a version, it also counts the edits that go through `.data`."""
        raise NotImplementedError

    @property
    def is_away(self) -> bool:
        """Whether it takes none of the device at the moment."""
        raise NotImplementedError


def bytes_away(tensors: Iterable[object]) -> int:
    return sum(item.nbytes for item in tensors if isinstance(item, Streamed) and item.is_away)


def edit_counts(weights: Iterable[Tensor]) -> list[int]:
    return [weight.edit_count for weight in weights if isinstance(weight, Streamed)]
