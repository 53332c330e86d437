"""A step that runs out of memory is run again beside paged gradients, or starts the paging."""

import pytest
import torch

from experiments import assert_near, long_task, weight_update
from gpus import PLACE
from leantrainer.ops.activation_store import ActivationStore
from leantrainer.ops.pages import HostSpace, TransferQueue
from leantrainer.paging import paging
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.placement import Placement, Tiers, place
from leantrainer.recovery import optimizer_step
from leantrainer.schedule.offloading import Offloader
from paging.paged_runs import assert_as_stock, paged, trainer_for
from scarcity import fail, plans_of

pytestmark = pytest.mark.usefixtures("small_buckets")
SGD = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 3, "max_steps": 2}


def fail_in_backward(monkeypatch, trainer, should_fail):
    """When backward reaches the attention, by when half of the gradients have arrived."""
    layer, linear = trainer.model.model.layers[0].self_attn.o_proj, torch.nn.functional.linear

    def fragile(input, weight, bias=None):
        output = linear(input, weight, bias)
        if weight is layer.weight and output.requires_grad:
            output.register_hook(lambda _: fail() if should_fail() else None)
        return output

    monkeypatch.setattr(torch.nn.functional, "linear", fragile)


def test_a_failure_in_the_middle_of_a_window(tmp_path, monkeypatch):
    stock, ours = (trainer_for(tmp_path, lean, **SGD) for lean in (None, paged()))
    expected, passes = weight_update(stock), []
    fail_in_backward(monkeypatch, ours, lambda: passes.append(0) or len(passes) == 2)
    assert_near(weight_update(ours), expected)
    # Each micro-batch at the loss would move every gradient, so checkpointing comes first.
    assert plans_of(ours) == ["the whole batch with checkpointing"]


@pytest.mark.parametrize("hooked", [False, True], ids=["library code", "a hook on the weight"])
def test_a_tied_heads_share_leaves_at_once_unless_somebody_watches(tmp_path, monkeypatch, hooked):
    expected, kinds = weight_update(trainer_for(tmp_path, **SGD)), []
    with_room_for(monkeypatch, 1)
    ours = trainer_for(tmp_path, paged(), **SGD)
    weight = ours.model.lm_head.weight
    if hooked:
        weight.register_hook(lambda gradient: gradient)
    fail_in_backward(
        monkeypatch,
        ours,
        lambda: kinds.append(type(weight.grad)) or (len(kinds) == 2 and not hooked),
    )
    assert_near(weight_update(ours), expected)
    assert kinds[0] is (type(None) if hooked else PagedTensor)
    assert ours.model.get_input_embeddings().weight is weight


def with_room_for(monkeypatch, gradients):
    """The device seems to have this many times the tiny model's gradients."""
    monkeypatch.setattr(paging, "_device_room", lambda *_: int(gradients * 21_376))


@pytest.mark.parametrize("room", [8, 2.9], ids=["unpaged", "partly paged"])
def test_paging_is_the_last_resort_of_a_step_that_does_not_fit(tmp_path, monkeypatch, room):
    options = {"gradient_accumulation_steps": 2, "max_steps": 3}
    expected = weight_update(trainer_for(tmp_path, **options))
    with_room_for(monkeypatch, room)
    if room < 3:  # the rule would keep nothing of so small a model
        kept = Placement(Tiers(15_000), Tiers(8_000), bucket=2048)
        monkeypatch.setattr(
            paging, "place", lambda *given: kept if given[3] == "auto" else place(*given)
        )
    ours = trainer_for(tmp_path, paged(offload_state="auto"), **options)
    embedding = ours.model.lm_head.weight

    def is_crowded():
        return ours.state.global_step > 0 and type(embedding.grad) is torch.Tensor

    fail_in_backward(monkeypatch, ours, is_crowded)
    assert_near(weight_update(ours), expected)
    assert "a step did not fit beside them, so they are paged" in str(ours.lean_report())


def test_state_that_fits_by_the_count_alone_is_paged_before_the_first_step(tmp_path, monkeypatch):
    with_room_for(monkeypatch, 8)
    monkeypatch.setattr(optimizer_step, "try_room_for_adam", lambda _: fail())
    assert_as_stock(tmp_path, paged(offload_state="auto"))
    with pytest.raises(torch.OutOfMemoryError, match="optimizer's step"):
        trainer_for(tmp_path, paged(offload_state=False)).train()


def test_parked_activations_give_the_same_gradients_even_after_the_rings_close(tmp_path):
    model, data = long_task("causal", 2, 32, width=512)
    ids, space = (
        torch.stack([row["input_ids"] for row in data]).to(PLACE),
        HostSpace(2**18, tmp_path),
    )
    weights, offloader = (
        list(model.to(PLACE).parameters()),
        Offloader(PLACE, lambda: ActivationStore(PLACE, space)),
    )
    expected = torch.autograd.grad(model(ids, labels=ids).loss, weights)
    loss = model(ids, labels=ids).loss
    offloader.send_graph_away([loss.grad_fn], PLACE, 2**40)
    assert space.ram > 0 and space.disk > 0
    for _ in range(2):
        found = torch.autograd.grad(loss, weights, retain_graph=True)
        assert all(map(torch.equal, found, expected))
        offloader.close()


@pytest.mark.virtual_gpu("only the simulator can tell when a copy was started")
def test_activations_come_back_through_the_ring_one_ahead():
    from cuda_sim import stand_in

    store = ActivationStore(PLACE, HostSpace(2**20, None))
    rows = [torch.full((1000,), index, dtype=torch.uint8, device=PLACE) for index in range(3)]
    fetches, uploads = [store.put(row) for row in rows], []
    for row, fetch in zip(rows[::-1], fetches[::-1], strict=True):
        with stand_in.traced() as trace:
            back = fetch()
        assert torch.equal(back, row)
        uploads.append(trace.uploads)
    assert uploads == [["pinned"] * 2, ["pinned"], []]


@pytest.mark.virtual_gpu("only the simulator can tell when the host waits")
def test_sending_waits_for_the_gpu_only_when_the_ring_is_full():
    from cuda_sim import stand_in

    queue, space = TransferQueue(PLACE, 32 * 2**14).open(), HostSpace(2**20, None)
    values, waits = torch.ones(4096, device=PLACE), []
    for _ in range(33):
        with stand_in.traced() as trace:
            queue.send(space.allocate(values.nbytes), values)
        waits.append(len(trace.syncs))
    assert waits == [0] * 32 + [1]
