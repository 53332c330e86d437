import pytest

from leantrainer import LeanConfig
from leantrainer.paging.placement import Needs, Tiers, place

GIB = 2**30
NEEDS = Needs(gradients=6 * GIB, state=12 * GIB, largest=GIB // 8)


def test_a_run_that_fits_to_the_byte_is_not_paged():
    assert not place(NEEDS, 18 * GIB, 9 * GIB).is_paged
    assert place(NEEDS, 18 * GIB - 1, 9 * GIB).is_paged
    assert not place(NEEDS, GIB, 9 * GIB, offload=False).is_paged


def test_gradients_have_the_first_claim_on_each_tier():
    placement = place(NEEDS, 8 * GIB, 7 * GIB)
    assert placement.gradients == Tiers(4 * GIB, 2 * GIB, 0)
    assert placement.state == Tiers(0, 5 * GIB, 7 * GIB)
    assert (placement.moved, placement.moved_on_disk) == (28 * GIB, 14 * GIB)


def test_forcing_keeps_nothing_but_the_gradients_that_ddp_needs():
    assert place(NEEDS, 80 * GIB, 0, offload=True).disk == 18 * GIB
    under_ddp = Needs(gradients=GIB, state=2 * GIB, largest=1, gradients_stay=True, accumulation=4)
    placement = place(under_ddp, 80 * GIB, 9 * GIB, offload=True)
    assert (placement.device, placement.ram, placement.moved) == (GIB, 2 * GIB, 4 * GIB)


SLICED = Needs(gradients=6 * GIB, state=12 * GIB, largest=GIB, narrow=5 * GIB, is_sliced=True)


def test_the_state_is_lent_room_only_to_spare_the_disk():
    assert place(SLICED, 8 * GIB, 14 * GIB, spares_disk=True) == place(SLICED, 8 * GIB, 14 * GIB)
    placement = place(SLICED, 8 * GIB, 7 * GIB, spares_disk=True)
    # A quarter of the room and the rings are left, and the one wide gradient stays.
    assert placement.gradients == Tiers(GIB, 2.5 * GIB, 0)
    assert placement.state == Tiers(4.625 * GIB, 4.5 * GIB, 2.875 * GIB)
    assert placement.widened().disk == 5.375 * GIB
    enough = place(SLICED, 8 * GIB, 12 * GIB, spares_disk=True)
    assert (enough.disk, enough.lent) == (0, 2.5 * GIB + enough.bucket)


def test_all_that_was_lent_can_be_taken_back():
    placement = place(SLICED, 8 * GIB, 7 * GIB, spares_disk=True)
    for _ in range(8):
        placement = placement.taking_back()
    assert (placement.lent, placement.state.device, sum(placement.state)) == (0, 0, 12 * GIB)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload_state": "always"}, "must be 'auto', True or False"),
        ({"offload_state": 1}, "must be 'auto', True or False"),
        ({"memory_limit": 0}, "leaves no room"),
        ({"memory_limit": 0.5}, "memory_limit=0.5 is not a size"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        LeanConfig(**settings)
