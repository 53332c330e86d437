"""Lazy logits that DataParallel gathers, or that accelerate's hooks move to another GPU."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import (
    TASKS,
    VOCAB,
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_outputs,
    averaging,
    carries_no_hooks,
    task,
    weight_update,
)

pytestmark = pytest.mark.two_gpus


def compare(folder, build, stock=transformers.Trainer, **options):
    results = []
    for cls in (stock, leantrainer.make_lean(stock)):
        model, data = build()
        trainer = averaging(cls(model, arguments(folder, **options), train_dataset=data))
        results.append((weight_update(trainer), trainer.predict(data)))
    (expected_update, expected), (update, found) = results
    assert_near(update, expected_update)
    assert_same_outputs(found[:2], expected[:2], 1e-4)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)
    assert carries_no_hooks(model)
    return trainer


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(input_ids=inputs["input_ids"])
        kept = inputs["labels"] != -100
        loss = F.cross_entropy(outputs.logits[kept], inputs["labels"][kept])
        return (loss, {"logits": outputs.logits}) if return_outputs else loss


def spread(folder, name="causal"):
    model, data = task(name)
    model.save_pretrained(folder / "model")
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers": 1}
    device_map = places | {"model.norm": 1, "lm_head": 1}
    return type(model).from_pretrained(folder / "model", device_map=device_map), data


@pytest.mark.parametrize("name", sorted(TASKS.keys() - {"spans"}))
def test_each_task_is_fused_in_its_replicas(tmp_path, name):
    """The last batch has one row, and so one replica."""
    assert_all_fused(compare(tmp_path, lambda: task(name, examples=17)))


def test_a_loss_on_the_gathered_logits_is_fused(tmp_path):
    assert_all_fused(compare(tmp_path, lambda: task("tied"), OwnLoss))


def test_a_bias_that_the_model_adds_is_gathered_once(tmp_path):
    def build():
        data = task("seq2seq")[1]
        sizes = {f"{part}_layers": 1 for part in ("encoder", "decoder")}
        sizes |= {f"{part}_ffn_dim": 8 for part in ("encoder", "decoder")}
        config = transformers.BartConfig(vocab_size=VOCAB, d_model=16, dropout=0.0, **sizes)
        config.use_cache = False
        model = transformers.BartForConditionalGeneration(config)
        model.final_logits_bias.normal_()
        return model, data

    assert_all_fused(compare(tmp_path, build))


def test_a_bias_that_differs_between_the_replicas_needs_real_logits(tmp_path):
    class Centred(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(VOCAB, 3), torch.nn.Linear(3, 3)

        def forward(self, input_ids, labels):
            states = self.embed(input_ids[:, 0])
            logits = self.head(states) + states.mean(0)
            return F.cross_entropy(logits, labels), logits

    trainer = compare(tmp_path, lambda: (task("single")[1], Centred())[::-1])
    assert "DataParallel's gather needs the real logits" in str(trainer.lean_report())


def test_a_replica_is_freed_without_the_collector(tmp_path):
    model, data = task("causal")
    heads = []
    model.lm_head.register_forward_pre_hook(lambda head, _: heads.append(weakref.ref(head)))
    gc.disable()
    try:
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data).train()
        assert [head() for head in heads] == [None] * 6
    finally:
        gc.enable()


@pytest.mark.parametrize("stock", [transformers.Trainer, OwnLoss])
def test_logits_moved_to_the_inputs_gpu_stay_lazy(tmp_path, stock):
    trainer = compare(tmp_path, lambda: spread(tmp_path), stock)
    assert_all_fused(trainer)
    assert "predictions" in {fused.operation for fused in trainer.lean_report().fused}


def test_the_best_classes_of_moved_logits(tmp_path):
    model, data = spread(tmp_path)
    logits = transformers.Trainer(model, arguments(tmp_path)).predict(data).predictions
    lean = leantrainer.LeanConfig(predictions="argmax")
    trainer = leantrainer.Trainer(model, arguments(tmp_path), lean=lean)
    assert_same_outputs(trainer.predict(data).predictions, logits.argmax(-1))
    assert_all_fused(trainer)
