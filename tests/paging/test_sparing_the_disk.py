"""A run that would need the disk keeps gradients narrow, and lends room to the state."""

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, assert_near, flat_weights, task, weight_update
from gpus import MIB, PLACE, room
from leantrainer.base.gauges import free_bytes
from leantrainer.layers import fusion
from leantrainer.paging import paging
from leantrainer.paging.narrow_gradients import narrowed
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.schedule import scheduler
from paging.paged_runs import ADAMW, assert_as_stock, logged, paged, qwen_config, trainer_for

WIDENED = "not 16-bit numbers after all"
FP16 = {"fp16": True, "optim": "adamw_torch_fused", "max_steps": 2}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_only_values_that_come_back_the_same_are_narrowed(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    back = narrowed(values, dtype).float()
    torch.testing.assert_close(back, values, rtol=0, atol=0, equal_nan=True)
    for other in (1 + 2**-23, 2**-149, torch.finfo(torch.float32).max):
        assert narrowed(torch.tensor([1.0, other]), dtype) is None


class Sees(transformers.TrainerCallback):
    def __init__(self, edit=lambda _: None):
        self.edit, self.item_sizes = edit, []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradient = model.model.layers[0].mlp.up_proj.weight.grad
        self.edit(gradient)
        if isinstance(gradient, PagedTensor):
            self.item_sizes.append(gradient.stored.pages.size // gradient.numel())


@pytest.mark.gpu
@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize(
    "options",
    [{"optim": "adamw_torch", "max_grad_norm": 0.0}, {}, {"fp16": False, "bf16": True}],
    ids=["unclipped", "clipped", "bf16"],
)
def test_narrow_gradients_give_stocks_numbers(tmp_path, options):
    """In fp16 the first step overflows, and is skipped."""
    sees, trainers = Sees(), []
    for lean in (None, paged(host_memory=0)):
        trainers.append(trainer_for(tmp_path, lean, callbacks=[sees], **FP16 | options))
        if scaler := trainers[-1].accelerator.scaler:
            scaler._init_scale, scaler._backoff_factor = 2.0**30, 2.0**-20
    expected, update = map(weight_update, trainers)
    assert_near(update, expected, 0 if options.get("max_grad_norm") == 0 else 1e-4)
    assert sees.item_sizes == [2, 2] and WIDENED not in str(trainers[1].lean_report())


@pytest.mark.gpu
@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize(
    "edit",
    [lambda gradient: gradient[1].add_(1e-3), lambda g: g.add_(torch.full_like(g, 1e-3))],
    ids=["a view", "a sum"],
)
def test_a_gradient_that_is_written_to_is_widened(tmp_path, edit):
    sees = Sees(edit)
    _, ours = assert_as_stock(tmp_path, paged(host_memory=0), callbacks=[sees], **FP16)
    assert sees.item_sizes == [4, 4] and WIDENED in str(ours.lean_report())


@pytest.mark.gpu
@pytest.mark.usefixtures("small_buckets")
def test_gradients_that_a_hook_or_the_optimizer_changes_keep_every_bit(tmp_path):
    def nesterov(model):
        model.model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: gradient / 3)
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True, foreach=True)

    options = FP16 | {"optimizer": nesterov, "max_grad_norm": 0.0, "width": 64}
    stock, ours = assert_as_stock(tmp_path, paged(host_memory=0), **options)
    assert torch.equal(flat_weights(ours.model), flat_weights(stock.model))
    assert WIDENED in str(ours.lean_report())


@pytest.mark.gpu
def test_fused_and_recomputed_layers_make_narrow_gradients(tmp_path, monkeypatch):
    """The counts at full size have no values, and rest on this."""
    monkeypatch.setattr(fusion, "least_numbers", lambda *_: 0)
    sees, lean = Sees(), leantrainer.LeanConfig(offload_state=True, host_memory=0)
    ours = trainer_for(tmp_path, lean, callbacks=[sees], gradient_checkpointing=True, **FP16)
    monkeypatch.setattr(scheduler, "_SPARE_SHARE", 1.0)
    ours.train()
    report = ours.lean_report()
    assert report.fused and report.fused_layers
    assert sees.item_sizes == [2, 2] and WIDENED not in str(report)


def more_than_is_free():
    """Ones, which took that much to make."""
    torch.cuda.empty_cache()
    stats = torch.cuda.memory_stats()
    # Small blocks cannot use the gaps in large segments, and earlier tests decide their size.
    gaps = stats["reserved_bytes.large_pool.current"] - stats["allocated_bytes.large_pool.current"]
    count = (free_bytes(PLACE) - gaps) // MIB + 1
    parts = [torch.empty(MIB // 4, device=PLACE) for _ in range(count)]
    return parts[0][:1].fill_(1).clone()


def heavy_trainer(folder, cls, *callbacks, **more):
    """36 MiB of weights, small enough that the allocator's blocks waste little of the room."""
    model, data = task("tied", hidden_size=256, intermediate_size=1024, num_hidden_layers=12)
    args = arguments(folder, **ADAMW | {"per_device_train_batch_size": 1, "max_steps": 2})
    return cls(model.to(PLACE), args, train_dataset=data, callbacks=list(callbacks), **more)


@pytest.mark.gpu
@pytest.mark.large
def test_lent_room_comes_back_for_a_callback_that_needs_it(tmp_path):
    """It holds some of the moments at that point, and then writes to them."""

    class Edits(transformers.TrainerCallback):
        def __init__(self, make_one):
            self.make_one = make_one

        def on_step_end(self, args, state, control, model, optimizer, **_):
            placements.append(paging.placement_of(optimizer))
            weights = (layer.mlp.down_proj.weight for layer in model.model.layers)
            moments = [optimizer.state[weight]["exp_avg"] for weight in weights]
            if state.global_step == 1:
                torch._foreach_add_(moments, self.make_one().item() * 1e-3)

    placements = []
    stock = heavy_trainer(tmp_path, transformers.Trainer, Edits(lambda: torch.ones(1)))
    expected = weight_update(stock)
    del stock
    lean = paged(offload_state="auto", host_memory=0)
    ours = heavy_trainer(tmp_path, leantrainer.Trainer, Edits(more_than_is_free), lean=lean)
    with room(100):
        assert_near(weight_update(ours), expected)
    assert placements[-2].lent > placements[-1].lent
    assert "call_event" not in vars(ours.callback_handler)


@pytest.mark.gpu
@pytest.mark.large
def test_lent_room_comes_back_for_an_evaluation_that_needs_it(tmp_path):
    def hungry(logits, labels):
        lent.append(paging.placement_of(ours.optimizer).lent)
        with torch.inference_mode():
            return more_than_is_free() if ours.state.global_step == 1 else logits.new_ones(1)

    lent, lean = [], paged(offload_state="auto", host_memory=0)
    ours = heavy_trainer(tmp_path, leantrainer.Trainer, lean=lean)
    ours.args.eval_strategy, ours.eval_dataset = "steps", ours.train_dataset[:1]
    ours.args.eval_steps, ours.preprocess_logits_for_metrics = 1, hungry
    ours.compute_metrics = lambda found: {"one": found.predictions.item()}
    with room(100):
        assert ours.train().global_step == 2
    assert logged(ours, "eval_one").tolist() == [1, 1]
    assert lent[0] > lent[1]


@pytest.mark.gpu
@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize("failures", [0, 4])
def test_state_in_lent_room_is_stepped_in_slices_and_leaves_when_asked(
    tmp_path, monkeypatch, failures
):
    def fails_in_step_2(query, *args, **kwargs):
        if ours.state.global_step and len(lent) < failures:
            lent.append(paging.placement_of(ours.optimizer).lent)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return attention(query, *args, **kwargs)

    options = {"bf16": True, "per_device_train_batch_size": 1, "max_grad_norm": 0.0}
    expected = weight_update(stock := trainer_for(tmp_path, width=512, **options))
    monkeypatch.setattr(paging, "_device_room", lambda *_: 300_000)
    lean = paged(offload_state="auto", host_memory=80_000)
    ours, lent = trainer_for(tmp_path, lean, width=512, **options), []
    attention = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fails_in_step_2)
    assert torch.equal(weight_update(ours), expected)
    assert paging.placement_of(ours.optimizer).lent > 0
    assert ("more of it is paged" in str(ours.lean_report())) == bool(failures)
    # The RAM that the gradients had takes some of that state when the run ends.
    moments, stocks = (
        [entries[key] for entries in item.optimizer.state.values() for key in sorted(entries)]
        for item in (ours, stock)
    )
    kept = sum(item.nbytes for item in moments if type(item) is torch.Tensor)
    assert kept < paging.placement_of(ours.optimizer).state.device - 60_000
    assert all(map(torch.equal, moments, stocks))


@pytest.mark.large
@pytest.mark.cpu_only("an estimate is the same on any machine")
def test_the_estimate_for_colab_is_what_the_virtual_t4_counts():
    """test_paging_under_caps.py has that run."""
    config = qwen_config(1536, 8960, 28, 12)
    ours = leantrainer.estimate(config, 8, 1024, "t4", precision="fp16").lean
    assert ours.fits and ours.recovery == "the whole batch with checkpointing and offloading"
    assert ours.disk_bytes / 1024 / MIB == pytest.approx(1.87, abs=0.05)
