"""What a run leaves behind, and what it does to the code beside it."""

import gc
import sys
import threading
import types
import weakref

import pytest
import torch
import transformers
from torch.optim import optimizer as optimizers

import leantrainer
from experiments import arguments, assert_near, padded_task, task, weight_update
from scarcity import PATCHES, after, first_layer, limit_rows

pytestmark = pytest.mark.usefixtures("packed_at_any_size")


class OwnLoss(leantrainer.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def whole_job(folder, cls=leantrainer.Trainer, name="causal", room=None, lean=None, **options):
    model, data = padded_task(name)
    config = leantrainer.LeanConfig(**lean or {})
    trainer = cls(model, arguments(folder, **options), train_dataset=data, lean=config)
    with PATCHES:
        if room:
            limit_rows(model, room)
        trainer.train()
        trainer.predict(data)
    assert "fused" in str(trainer.lean_report())
    return weakref.ref(first_layer(model).weight)


JOBS = {
    "plain": {},
    "own loss": {"cls": OwnLoss},
    "micro-batches": {"room": 1},
    "split layers": {"cls": OwnLoss, "room": 1},
    "averaged": {"name": "single", "gradient_accumulation_steps": 2},
    "paged": {"lean": {"offload_state": True}, "optim": "adamw_torch"},
    "lazy": {"lean": {"predictions": "lazy"}},
}


@pytest.mark.parametrize("job", JOBS)
def test_the_weights_go_with_their_names(tmp_path, job):
    whole_job(tmp_path, **JOBS[job])  # the imports of a first run can hold its frames
    gc.disable()
    try:
        assert whole_job(tmp_path, **JOBS[job])() is None
    finally:
        gc.enable()


def test_the_next_fold_starts_without_the_last_ones_mixed_precision_model(tmp_path):
    def fold():
        model, data = task("causal")
        trainer = leantrainer.Trainer(model.half(), arguments(tmp_path), train_dataset=data)
        assert all(head() is None for head in earlier)
        trainer.train()
        earlier.append(weakref.ref(model.lm_head))

    earlier = []
    fold()
    gc.collect()
    gc.disable()
    try:
        fold()
        fold()
    finally:
        gc.enable()


def process_wide_state():
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    modules = torch.nn.modules.module
    tables = [table for name, table in vars(modules).items() if name.startswith("_global")]
    return [*map(dict, (*hooks, *filter(None, tables))), dict(vars(torch.Tensor)), sys.getprofile()]


@pytest.mark.parametrize("job", JOBS)
def test_a_finished_run_leaves_no_hook_or_patch(tmp_path, job):
    model, data = task("causal")
    transformers.Trainer(model, arguments(tmp_path), train_dataset=data).train()
    before = process_wide_state()
    whole_job(tmp_path, **JOBS[job])
    assert process_wide_state() == before


def test_a_run_that_raises_leaves_none_either(tmp_path):
    class Failing(OwnLoss):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / (1 // (2 - self.state.global_step) + 1)

    before = process_wide_state()
    with pytest.raises(ZeroDivisionError):
        whole_job(tmp_path, Failing)
    assert process_wide_state() == before


@pytest.mark.parametrize("cls", [leantrainer.Trainer, OwnLoss])
def test_another_thread_gets_the_plain_model_in_the_middle_of_a_step(tmp_path, cls):
    model, data = padded_task("causal")
    trainer = cls(model, arguments(tmp_path, learning_rate=0.0), train_dataset=data)
    batch = transformers.default_data_collator(data[:4])
    inputs = [batch[name].to(model.device) for name in ("input_ids", "attention_mask")]
    expected, found = model(*inputs).logits.detach(), []

    def serve():
        with torch.no_grad():
            found.append(model(*inputs).logits)

    def interrupt(output):
        if output.requires_grad:
            thread = threading.Thread(target=serve)
            thread.start()
            thread.join()

    after(first_layer(model), interrupt)
    trainer.train()
    assert [type(logits) for logits in found] == [torch.Tensor] * 3
    assert all(torch.equal(logits, expected) for logits in found)
    assert trainer.lean_report().skipped["padding"] and not trainer.lean_report().fallbacks


def test_callbacks_may_be_given_another_model_and_other_arguments(tmp_path):
    class Embedded(transformers.Trainer):
        """As SetFit's does."""

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            handler, names = self.callback_handler, ("logging", "eval", "save")
            fields = {
                name: value for name, value in vars(self.args).items() if name.startswith(names)
            }

            def call_event(event, _, state, control, **more):
                for callback in handler.callbacks:
                    others = types.SimpleNamespace(**fields), state, control
                    control = getattr(callback, event)(*others, model=object(), **more) or control
                return control

            handler.call_event = call_event

    def update(cls, **lean):
        model, data = task("causal")
        return weight_update(cls(model, arguments(tmp_path), train_dataset=data, **lean))

    paged = leantrainer.LeanConfig(offload_state=True)
    assert_near(update(leantrainer.make_lean(Embedded), lean=paged), update(Embedded))
