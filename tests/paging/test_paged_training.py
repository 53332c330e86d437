"""A paged run gives stock's numbers, whatever the optimizer and whoever looks at it."""

import gc
import signal
import weakref

import pytest
import torch
import transformers
from torch import optim
from torch.testing._internal.distributed.fake_pg import FakeStore

from experiments import assert_near, flat_weights, weight_update
from leantrainer.paging import paging
from leantrainer.paging.paged_tensor import PagedTensor
from paging.paged_runs import assert_as_stock, logged, paged, trainer_for

pytestmark = pytest.mark.usefixtures("small_buckets")


def in_groups(cls, **options):
    def make(model):
        weights = list(model.parameters())
        return cls([{"params": weights[::2]}, {"params": weights[1::2], "lr": 3e-3}], **options)

    return make


class Lion(optim.Optimizer):
    """Nobody's that we know. It scales a whole gradient in place, and replaces its state."""

    def __init__(self, weights, lr=1e-2):
        super().__init__(weights, {"lr": lr})

    def scale(self, gradient):
        return gradient.norm()

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.grad /= self.scale(weight.grad)
                    state = self.state[weight]
                    state["mean"] = 0.9 * state.get("mean", 0) + weight.grad
                    weight -= group["lr"] * state["mean"]


class GloballyScaled(Lion):
    def scale(self, gradient):
        weights = (weight for group in self.param_groups for weight in group["params"])
        return sum(weight.grad.norm() for weight in weights if weight.grad is not None)


class Counting(Lion):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        return super().step(closure)

    def scale(self, gradient):
        return self.calls


class AdaptsLate(Lion):
    """What it learns from all the weights reaches them only after the check's few steps."""

    def step(self, closure=None):
        first = self.param_groups[0]
        gradients = (weight.grad for group in self.param_groups for weight in group["params"])
        first["total"] = first.get("total", 0) + sum(g.norm() for g in gradients if g is not None)
        first["steps"] = first.get("steps", 0) + 1
        return super().step(closure)

    def scale(self, gradient):
        first = self.param_groups[0]
        return first["total"] if first["steps"] > 7 else 1.0


class CountsInGroups(Lion):
    def step(self, closure=None):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        return super().step(closure)

    def scale(self, gradient):
        return self.param_groups[0]["steps"]


class AllAtOnce(Lion):
    @torch.no_grad()
    def step(self, closure=None):
        weights = [weight for group in self.param_groups for weight in group["params"]]
        weights = [weight for weight in weights if weight.grad is not None]
        gradients = [weight.grad for weight in weights]
        torch._foreach_div_(gradients, max(gradient.abs().max() for gradient in gradients))
        torch._foreach_mul_(gradients, [1 / (1 + index) for index in range(len(weights))])
        torch._foreach_add_(weights, gradients, alpha=-0.01)


class InheritsAdam(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


OPTIMIZERS = {
    "amsgrad": in_groups(optim.Adam, amsgrad=True, foreach=True, weight_decay=0.1),
    "nesterov": in_groups(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "rmsprop": in_groups(optim.RMSprop, centered=True, momentum=0.5),
    "lion": in_groups(Lion),
    "counts in groups": in_groups(CountsInGroups),
    "subclass": in_groups(InheritsAdam),
} | {
    name: in_groups(getattr(optim, name))
    for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Adafactor")
}


@pytest.mark.parametrize("name", ["adamw_torch", "adamw_torch_fused", "adafactor", "sgd"])
def test_stocks_optimizers_with_clipping_accumulation_and_a_schedule(tmp_path, name):
    options = {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine", "warmup_steps": 1}
    stock, _ = assert_as_stock(tmp_path, optim=name, **options)
    assert logged(stock, "grad_norm").min() > stock.args.max_grad_norm


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_without_clipping_weights_and_state_are_stocks_to_the_bit(tmp_path, name):
    options = {"optimizer": OPTIMIZERS[name], "gradient_accumulation_steps": 2, "max_grad_norm": 0}
    stock, ours = assert_as_stock(tmp_path, max_steps=2, **options)
    assert torch.equal(flat_weights(ours.model), flat_weights(stock.model))
    found, expected = (trainer.optimizer.state_dict() for trainer in (ours, stock))
    assert found["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(found["state"], expected["state"], rtol=0, atol=0, check_device=True)
    kinds = {type(value) for entries in found["state"].values() for value in entries.values()}
    assert PagedTensor in kinds or name == "Adafactor"


def test_bf16_weights(tmp_path):
    assert_as_stock(tmp_path, cast=torch.bfloat16, gradient_accumulation_steps=2)


@pytest.mark.gpu
@pytest.mark.parametrize("clip", [0.0, 0.5])
@pytest.mark.parametrize("name", ["adamw_torch", "adamw_torch_fused"])
def test_steps_that_the_scaler_skips(tmp_path, name, clip):
    class Overflows(transformers.TrainerCallback):
        """In one paged gradient alone, and in the first batch of its window."""

        def on_substep_end(self, args, state, control, model, **_):
            if state.global_step in (0, 2):
                model.lm_head.weight.grad[3, 5] = torch.inf

    options = {"optim": name, "max_grad_norm": clip, "gradient_accumulation_steps": 2}
    stock, ours = assert_as_stock(
        tmp_path, fp16=True, max_steps=4, callbacks=[Overflows()], tolerance=1e-3, **options
    )
    assert ours.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale() <= 2**14


class Meddler(transformers.TrainerCallback):
    """Reads and changes gradients and state in the ways that scripts do."""

    def __init__(self):
        self.seen, self.kept = [], []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        def look(*_):
            self.seen += [model.lm_head.weight.grad.sum(), model.lm_head.weight.sum()]

        optimizer.optimizer.register_step_pre_hook(look)
        optimizer.optimizer.register_step_post_hook(look)

    def on_substep_end(self, args, state, control, model, **_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = [weight.grad for weight in model.parameters()]
        self.seen += [torch.cat([gradient.flatten() for gradient in gradients])]
        self.seen += [gradient.data.norm(2) for gradient in gradients]
        self.seen += [torch.tensor(gradients[0].detach().cpu().numpy())]
        with torch.inference_mode():
            self.seen += [gradients[0].t().reshape(-1).to(torch.float64)]
        gradients[0][5:9].zero_()
        gradients[1].data.t().mul_(torch.arange(16, device=args.device))
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        model.model.layers[0].mlp.down_proj.weight.grad = gradients[-4] * 0 + 1
        self.kept.append(gradients[0])

    def on_optimizer_step(self, args, state, control, model, optimizer, **_):
        self.seen += [model.lm_head.weight.grad.clone()]
        optimizer.state[model.lm_head.weight]["momentum_buffer"] *= 0.5


def test_code_that_reads_and_changes_every_gradient(tmp_path):
    results = []
    for lean in (None, paged()):
        meddler = Meddler()
        options = {"optimizer": OPTIMIZERS["nesterov"], "gradient_accumulation_steps": 2}
        trainer = trainer_for(tmp_path, lean, callbacks=[meddler], **options)
        results.append([weight_update(trainer), *meddler.seen, *map(torch.clone, meddler.kept)])
    assert type(meddler.kept[0]) is PagedTensor
    for expected, found in zip(*results, strict=True):
        assert_near(found, expected)
    for misuse in (PagedTensor.data_ptr, torch.from_dlpack, torch.Tensor.t_):
        with pytest.raises(RuntimeError, match=r"is paged, so it .*\(offload_state=False"):
            misuse(meddler.kept[0])


def state_kinds(trainer):
    return {
        type(value) for entries in trainer.optimizer.state.values() for value in entries.values()
    }


@pytest.fixture
def no_room(monkeypatch):
    """Returns the default way of paging, which then has to act."""
    monkeypatch.setattr(paging, "_device_room", lambda *_: 1000)
    return paged(offload_state="auto")


@pytest.mark.parametrize("cls", [GloballyScaled, Counting, AdaptsLate, AllAtOnce])
def test_an_optimizer_that_couples_its_weights_has_only_its_gradients_paged(tmp_path, no_room, cls):
    class Looks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            kinds.add(type(model.lm_head.weight.grad))

    kinds, options = set(), {"max_steps": 9, "warmup_steps": 2, "callbacks": [Looks()]}
    _, ours = assert_as_stock(tmp_path, no_room, optimizer=in_groups(cls), **options)
    assert f"The state stays, because {cls.__name__} cannot" in str(ours.lean_report())
    assert PagedTensor in kinds - state_kinds(ours)


def test_an_unknown_optimizer_that_passes_the_check_is_paged_unasked(tmp_path, no_room):
    _, ours = assert_as_stock(tmp_path, no_room, optimizer=OPTIMIZERS["lion"])
    assert PagedTensor in state_kinds(ours)


def test_paging_ends_when_an_unknown_optimizers_state_turns_out_to_fit(tmp_path, monkeypatch):
    weights = sum(weight.nbytes for weight in trainer_for(tmp_path).model.parameters())
    monkeypatch.setattr(paging, "_device_room", lambda *_: int(2.5 * weights))
    _, ours = assert_as_stock(tmp_path, paged(offload_state="auto"), optimizer=OPTIMIZERS["lion"])
    assert "paging has ended" in str(ours.lean_report())
    assert state_kinds(ours) == {torch.Tensor}


@pytest.mark.cpu_only("the virtual GPU cannot run the kernels of bitsandbytes")
@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("adamw_bnb_8bit", "bitsandbytes"),
        ("paged_lion_32bit", "bitsandbytes"),
        ("schedule_free_adamw", "schedulefree"),
        ("schedule_free_sgd", "schedulefree"),
    ],
)
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
def test_other_libraries_optimizers_train_and_resume_to_the_bit(tmp_path, no_room, name, library):
    pytest.importorskip(library)
    options = {"optim": name, "max_grad_norm": 0, "max_steps": 4, "warmup_steps": 1, "width": 512}
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    stock, ours = assert_as_stock(tmp_path, no_room, **options | saving)
    assert torch.equal(flat_weights(ours.model), flat_weights(stock.model))
    large = ours.optimizer.state[ours.model.model.layers[0].mlp.up_proj.weight].values()
    kinds = {value.dtype for value in large if isinstance(value, PagedTensor)}
    assert (torch.uint8 if "8bit" in name else torch.float32) in kinds

    class LooksAtTheLoadedState(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            assert PagedTensor in state_kinds(resumed[1])

    resumed = [trainer_for(tmp_path, lean, **options) for lean in (None, no_room)]
    resumed[1].add_callback(LooksAtTheLoadedState)
    checkpoint = str(tmp_path / "checkpoint-2")
    assert torch.equal(
        *(weight_update(item, resume_from_checkpoint=checkpoint) for item in resumed)
    )


def test_a_run_that_fits_has_no_hook_and_no_pages(tmp_path):
    class Looks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
            seen.append({type(weight.grad) for weight in model.parameters()})
            assert not optimizer.optimizer._optimizer_step_pre_hooks

    seen = []
    trainer = trainer_for(tmp_path, paged(offload_state="auto"), callbacks=[Looks()], max_steps=1)
    trainer.train()
    assert seen == [{torch.Tensor}]
    assert "paged" not in str(trainer.lean_report())


def test_training_again_and_stepping_by_hand_go_on_from_the_paged_state(tmp_path):
    updates = []
    for lean in (None, paged()):
        trainer = trainer_for(tmp_path, lean, max_steps=2)
        trainer.train()
        before = flat_weights(trainer.model)
        trainer.train()
        trainer.model.lm_head.weight.sum().backward()
        assert type(trainer.model.lm_head.weight.grad) is torch.Tensor
        for group in trainer.optimizer.param_groups:
            group["lr"] = 0.01
        trainer.optimizer.step()
        updates.append(flat_weights(trainer.model) - before)
    assert_near(updates[1], updates[0])
    pages = weakref.ref(trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"].stored)
    del trainer
    gc.collect()
    assert pages() is None


def test_ctrl_c_waits_for_the_step_to_end(tmp_path, monkeypatch, ctrl_c):
    stock = trainer_for(tmp_path, lr_scheduler_type="constant", max_steps=1)
    expected = weight_update(stock)
    ours = trainer_for(tmp_path, paged(), lr_scheduler_type="constant")
    before, fetch, signals = flat_weights(ours.model), PagedTensor.fetch, [signal.SIGINT]

    def interrupted(tensor):
        if signals:
            signal.raise_signal(signals.pop())
        return fetch(tensor)

    monkeypatch.setattr(PagedTensor, "fetch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ours.train()
    assert_near(flat_weights(ours.model) - before, expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_assigning_to_the_data_of_gradients_and_state(tmp_path):
    class Assigns(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            for weight in model.parameters():
                weight.grad.data = weight.grad.data + 0.01
                weight.grad.data *= 0.5

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradient = model.lm_head.weight.grad
            old, new = gradient.data, gradient.data.clamp(-1e-3, 1e-3)
            gradient.data = new
            new[3] = old[5]  # the new values are shared, and the old ones stay as they were

        def on_optimizer_step(self, args, state, control, model, optimizer, **_):
            for entries in optimizer.state.values():
                entries["exp_avg"].data = entries["exp_avg"] * 0.5

    assert_as_stock(tmp_path, callbacks=[Assigns()], gradient_accumulation_steps=2)


class Interrupts(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        raise KeyboardInterrupt


def interrupted_model(folder, lean):
    trainer = trainer_for(folder, lean, callbacks=[Interrupts()], max_grad_norm=0)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer.model


def test_an_interrupted_models_gradients_can_be_printed_and_cast(tmp_path):
    stock, ours = (interrupted_model(tmp_path, lean) for lean in (None, paged()))
    assert type(ours.lm_head.weight.grad) is PagedTensor
    assert f"{ours.lm_head.weight.grad[3, 5]:.3e}" == f"{stock.lm_head.weight.grad[3, 5]:.3e}"
    found, expected = (model.to(torch.bfloat16).lm_head.weight.grad for model in (ours, stock))
    assert torch.equal(found, expected)


def test_a_collective_is_refused_since_its_result_would_be_lost(tmp_path):
    gradient = interrupted_model(tmp_path, paged()).lm_head.weight.grad
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(RuntimeError, match=r"cannot be given to torch\.distributed"):
            torch.distributed.all_reduce(gradient)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("foreach", [False, True])
def test_weights_that_a_group_lists_twice(tmp_path, foreach):
    def make(model):
        twice = [model.lm_head.weight, model.model.layers[0].self_attn.q_proj.weight]
        return optim.AdamW([*model.parameters(), *twice], foreach=foreach)

    assert_as_stock(tmp_path, optimizer=make)


def test_a_paged_gradient_cannot_become_an_ordinary_tensors_data(tmp_path):
    class Aliases(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            torch.zeros(()).data = model.lm_head.weight.grad

    trainer = trainer_for(tmp_path, paged(fuse_head=False), callbacks=[Aliases()])
    with pytest.raises(RuntimeError, match=r"paged, so it cannot become another tensor's \.data"):
        trainer.train()
    assert "data" not in vars(torch.Tensor)
