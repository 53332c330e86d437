"""Real allocation failures: stock dies under the cap, and ours gives uncapped stock's update."""

import gc

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_near, assert_same_outputs, long_task, weight_update
from process_memory import memory_cap, private_bytes
from scarcity import plans_of

pytestmark = [pytest.mark.large, pytest.mark.cpu_only("they cap the host's memory")]
MIB = 2**20


def in_batch_negatives(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)))


def hungry_backward():
    model, data = long_task("single", 16, 16, width=24)

    def take_memory(gradient):
        torch.empty(len(gradient) * 8 * MIB, dtype=torch.uint8)

    def hook(module, inputs, output):
        output.register_hook(take_memory)

    model.bert.encoder.layer[0].output.register_forward_hook(hook)
    return model, data


# name -> (model and data, arguments, trainer options, what should save it)
CASES = {
    "large batch": (
        lambda: long_task("single", 64, 64),
        {"per_device_train_batch_size": 64},
        {},
        "micro-batches",
    ),
    "uneven labels": (
        lambda: long_task("causal", 32, 128),
        {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2},
        {},
        "micro-batches",
    ),
    "one long row": (lambda: long_task("causal", 1, 512, layers=8), {}, {}, "checkpointing"),
    "in-batch negatives": (
        lambda: long_task("single", 16, 32, layers=12),
        {"per_device_train_batch_size": 16},
        {"compute_loss_func": in_batch_negatives},
        "checkpointing",
    ),
    "in backward": (hungry_backward, {"per_device_train_batch_size": 16}, {}, "micro-batches"),
}


def run_cases(folder):
    for name, (make, options, extra, cure) in CASES.items():

        def trainer_of(cls, make=make, options=options, extra=extra):
            model, data = make()
            if cls is leantrainer.Trainer and make is hungry_backward:  # its hook may run again
                extra = {"lean": leantrainer.LeanConfig(split_custom_loss=True)}
            return cls(
                model,
                arguments(folder, max_steps=2, learning_rate=0.01, **options),
                train_dataset=data,
                **extra,
            )

        expected = weight_update(trainer_of(transformers.Trainer))
        stock, lean = trainer_of(transformers.Trainer), trainer_of(leantrainer.Trainer)
        gc.collect()
        with memory_cap(64 * MIB):
            with pytest.raises(RuntimeError, match="allocate"):
                stock.train()
            del stock
            gc.collect()
            update = weight_update(lean)
        print(name, plans_of(lean), f"{(update - expected).norm() / expected.norm():.1e}")
        assert_near(update, expected, 1e-3)
        assert cure in plans_of(lean)[-1]
    check_prediction(folder)
    check_offloading(folder)
    long_rows, big_model = (
        long_task("single", 2, 2048, width=8192),
        long_task("single", 2, 8, 1, 2**17),
    )
    check_diagnosis(
        folder, *long_rows, "micro-batches of 1 with checkpointing and offloading", "Shorten"
    )
    check_diagnosis(folder, *big_model, "optimizer's step", "offload_state=True")


def check_prediction(folder):
    model, data = long_task("single", 128, 64)
    args = arguments(folder, per_device_eval_batch_size=128)
    stock, lean = transformers.Trainer(model, args), leantrainer.Trainer(model, args)
    expected = stock.predict(data)
    with memory_cap(64 * MIB):
        with pytest.raises(RuntimeError, match="allocate"):
            stock.predict(data)
        assert_same_outputs(lean.predict(data)[:2], expected[:2], 1e-4)


class Unlayered(torch.nn.Module):
    """One row and no layers, so neither splitting nor checkpointing can help."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.9, 1.1, 1024))

    def forward(self, values):
        for _ in range(30):
            values = (values * self.weight).sin()
        return (values.square().mean(),)


def check_offloading(folder):
    data = [{"values": torch.rand(512, 1024)}]
    stock, lean = (
        cls(Unlayered(), arguments(folder, max_steps=1, learning_rate=100), train_dataset=data)
        for cls in (transformers.Trainer, leantrainer.Trainer)
    )
    expected = weight_update(stock)
    with memory_cap(64 * MIB):
        with pytest.raises(RuntimeError, match="allocate"):
            stock.train()
        assert_near(weight_update(lean), expected, 1e-3)
    assert "offloading" in plans_of(lean)[-1]


def check_diagnosis(folder, model, data, culprit, cure):
    args, lean = arguments(folder, optim="adamw_torch"), leantrainer.LeanConfig(offload_state=False)
    trainer = leantrainer.Trainer(model, args, train_dataset=data, lean=lean)
    weights = [weight.clone() for weight in model.parameters()]
    gc.collect()
    before = private_bytes()
    with memory_cap(44 * MIB), pytest.raises(torch.OutOfMemoryError) as kept_like_a_notebook_does:
        trainer.train()
    message = str(kept_like_a_notebook_does.value)
    print(message)
    assert culprit in message and cure in message
    assert private_bytes() - before < 8 * MIB
    assert all(map(torch.equal, weights, model.parameters()))


def test_runs_that_stock_cannot_finish(tmp_path):
    print(run_in_child(run_cases, str(tmp_path)))
