"""A head with LoRA, or a frozen 4-bit one, is fused."""

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, assert_all_fused, assert_near, assert_same_prediction, task
from head.written_losses import LOSSES, with_loss
from quantized import in_four_bits, trained_update

peft = pytest.importorskip("peft")
ON_A_CPU = pytest.mark.cpu_only("bitsandbytes has CUDA kernels of its own")


def adapted(model, targets=("q_proj", "lm_head"), **options):
    config = peft.LoraConfig(
        r=4, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config)


def compare(folder, prepare, name="causal", loss=None, tolerance=1e-4, **options):
    results = []
    for base in (transformers.Trainer, leantrainer.Trainer):
        model, data = task(name)
        cls = with_loss(base, LOSSES[loss]) if loss else base
        trainer = cls(prepare(model), arguments(folder, **options), train_dataset=data)
        results.append((trained_update(trainer), trainer.predict(data)))
    (stock_update, expected), (update, found) = results
    assert_near(update, stock_update, tolerance)
    assert_same_prediction(found, expected, 10 * tolerance)
    return trainer


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_dropout": 0.3, "lora_alpha": 32}, {"use_rslora": True, "lora_bias": True}],
    ids=str,
)
def test_a_head_with_lora(tmp_path, options):
    assert_all_fused(compare(tmp_path, lambda model: adapted(model, **options)))


@pytest.mark.parametrize(("name", "loss"), [("capped", None), ("scaled", None), ("tied", "focal")])
def test_what_follows_an_adapted_head_is_fused_too(tmp_path, name, loss):
    assert_all_fused(compare(tmp_path, adapted, name, loss))


@pytest.mark.gpu
def test_a_head_with_lora_in_fp16(tmp_path):
    assert_all_fused(compare(tmp_path, adapted, tolerance=3e-3, fp16=True))


def test_dora_is_stocks_and_says_so(tmp_path):
    trainer = compare(tmp_path, lambda model: adapted(model, use_dora=True))
    assert any("lm_head" in fallback.part for fallback in trainer.lean_report().fallbacks)


@ON_A_CPU
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=str)
def test_a_four_bit_head(tmp_path, targets):
    updates = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("causal")
        model = in_four_bits(model, tmp_path / "model", head_too=True)
        assert model.lm_head.weight.dtype == torch.uint8
        trainer = cls(adapted(model, targets), arguments(tmp_path), train_dataset=data)
        updates.append(trained_update(trainer))
    assert_near(updates[1], updates[0])
    assert_all_fused(trainer)
