"""Whole runs on `cuda`, as users write them, beside stock's."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import leantrainer
from experiments import (
    DROPOUT,
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_prediction,
    averaging,
    task,
    weight_update,
)
from gpus import through_the_pinned_ring

pytestmark = pytest.mark.gpu
README = Path(__file__).parents[2] / "README.md"
FP16_TOLERANCE = 5e-3


def readme_trainer(sign):
    """The class that the README's example imports before the change (-) or after it (+)."""
    example = re.search(r"```diff\n(.*?)```", README.read_text(), re.DOTALL)[1]
    names = {}
    exec("\n".join(line[1:] for line in example.splitlines() if line[0] in (sign, " ")), names)
    return names["Trainer"]


@pytest.mark.parametrize("name", ["causal", "single"])
@pytest.mark.parametrize(("fp16", "tolerance"), [(False, 1e-4), (True, FP16_TOLERANCE)])
def test_the_readmes_example_trains_evaluates_and_predicts(tmp_path, name, fp16, tolerance):
    results = []
    for sign in "-+":
        model, data = task(name, **DROPOUT[name])
        args = arguments(tmp_path, fp16=fp16, max_grad_norm=1.0, dataloader_pin_memory=True)
        trainer = readme_trainer(sign)(model, args, train_dataset=data, eval_dataset=data)
        update = weight_update(trainer)
        losses = trainer.state.log_history[-1]["train_loss"], trainer.evaluate()["eval_loss"]
        results.append((update, losses, trainer.predict(data)))
    (expected_update, expected_losses, expected), (update, losses, found) = results
    print(f"the update differs by {(update - expected_update).norm() / update.norm():.1e}")
    assert model.device.type == "cuda"
    assert_near(update, expected_update, tolerance)
    assert losses == pytest.approx(expected_losses, rel=tolerance)
    assert_same_prediction(found, expected, tolerance)
    assert_all_fused(trainer)
    with through_the_pinned_ring():
        assert_same_prediction(trainer.predict(data), expected, tolerance)


@pytest.mark.virtual_gpu("only the simulator lists launches")
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("name", "kernel"), [("causal", "fold_rows_kernel"), ("single", "head_backward_kernel")]
)
def test_our_kernels_do_the_work_in_either_order_of_threads(tmp_path, name, kernel, backwards):
    from cuda_sim import stand_in

    def run(cls, **options):
        model, data = task(name)
        trainer = cls(model, arguments(tmp_path), train_dataset=data, **options)
        return weight_update(trainer), trainer.predict(data)

    expected = run(transformers.Trainer)
    run(leantrainer.Trainer)  # or the first-use checks' launches would hide a fallback
    usual = stand_in.Schedule(stand_in.Policy.COMPUTE_FIRST, compute_on_default_stream=True)
    usual._replace(reverse_threads=backwards, reverse_blocks=backwards).apply()
    try:
        with stand_in.traced() as trace:
            found = run(leantrainer.Trainer, lean=leantrainer.LeanConfig(scratch="16KiB"))
    finally:
        usual.apply()
    assert kernel in trace.launches and "pinned" in trace.downloads
    assert_near(found[0], expected[0])
    assert_same_prediction(found[1], expected[1])


def test_fused_adam_with_accumulation_checkpointing_and_workers(tmp_path):
    options = {
        "optim": "adamw_torch_fused",
        "learning_rate": 0.01,
        "fp16": True,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing": True,
        "dataloader_num_workers": 1,
        "dataloader_pin_memory": True,
    }
    updates = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("causal", **DROPOUT["causal"])
        trainer = cls(model, arguments(tmp_path, **options), train_dataset=data)
        updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0], 3e-2)  # Adam magnifies the rounding of small gradients
    assert_all_fused(trainer)


@pytest.mark.parametrize("gpus", [1, pytest.param(2, marks=pytest.mark.two_gpus)])
def test_device_map_auto_is_fused(tmp_path, gpus):
    original, data = task("causal", num_hidden_layers=4)
    original.save_pretrained(tmp_path / "model")
    results = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model = type(original).from_pretrained(tmp_path / "model", device_map="auto")
        trainer = cls(model, arguments(tmp_path), train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert len({weight.device for weight in model.parameters()}) == gpus
    assert_near(results[1][0], results[0][0])
    assert_same_prediction(results[1][1], results[0][1], 1e-4)
    assert_all_fused(trainer)


@pytest.mark.parametrize("saved_as", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_checkpoint_trains_with_fp16(tmp_path, saved_as):
    model, data = task("causal")
    model.to(saved_as).save_pretrained(tmp_path / "model")
    loaded = type(model).from_pretrained(tmp_path / "model", dtype="auto")
    assert loaded.dtype == saved_as
    stock = transformers.Trainer(model.float(), arguments(tmp_path, fp16=True), train_dataset=data)
    expected = weight_update(stock)
    lean = leantrainer.Trainer(loaded, arguments(tmp_path, fp16=True), train_dataset=data)
    assert_near(weight_update(lean), expected, FP16_TOLERANCE)
    assert_all_fused(lean)


@pytest.mark.two_gpus
@pytest.mark.parametrize("name", ["causal", "single"])
@pytest.mark.parametrize(("fp16", "tolerance"), [(False, 1e-4), (True, FP16_TOLERANCE)])
def test_data_parallel_is_fused_and_gives_stocks_results(tmp_path, name, fp16, tolerance):
    results = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task(name, **DROPOUT[name])
        trainer = averaging(cls(model, arguments(tmp_path, fp16=fp16), train_dataset=data))
        held = torch.cuda.memory_allocated(1)
        torch.cuda.reset_peak_memory_stats(1)
        results.append((weight_update(trainer), trainer.predict(data)))
        assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
        assert torch.cuda.max_memory_allocated(1) > held
    assert_near(results[1][0], results[0][0], tolerance)
    assert_same_prediction(results[1][1], results[0][1], tolerance)
    assert_all_fused(trainer)
