"""The data pipelines and subclasses that people bring."""

import contextlib

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

import leantrainer
from experiments import (
    VOCAB,
    Scripted,
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_outputs,
    carries_no_hooks,
    indices,
    task,
    weight_update,
    word_tokenizer,
)
from leantrainer import LeanConfig


def stock_and_lean(cls=transformers.Trainer):
    return cls, leantrainer.make_lean(cls)


def assert_same_run(results):
    (stock_update, expected), (update, found) = results
    assert_near(update, stock_update)
    assert_same_outputs(found[:2], expected[:2], 1e-4)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


@pytest.mark.parametrize("container", ["list", "datasets"])
@pytest.mark.parametrize(
    ("name", "collator"),
    [
        ("single", "DataCollatorWithPadding"),
        ("tokens", "DataCollatorForTokenClassification"),
        ("seq2seq", "DataCollatorForSeq2Seq"),
    ],
)
def test_collators_that_pad_each_batch(tmp_path, name, collator, container):
    wrap = list if container == "list" else pytest.importorskip("datasets").Dataset.from_list
    results = []
    for cls in stock_and_lean():
        model, examples = task(name)
        data = wrap(
            [
                {
                    key: (value[: 3 + index * 5 % 7] if value.dim() else value).tolist()
                    for key, value in example.items()
                }
                for index, example in enumerate(examples)
            ]
        )
        collate = getattr(transformers, collator)(word_tokenizer())
        trainer = cls(model, arguments(tmp_path), collate, data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    assert_all_fused(trainer)


@pytest.mark.parametrize(
    "options",
    [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}],
    ids=["in process", "workers"],
)
def test_evaluation_during_training(tmp_path, options):
    results, seen = [], []

    def metrics(prediction):
        seen.append(prediction.predictions)
        return {}

    schedule = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    for cls in stock_and_lean():
        model, data = task("tied")
        args = arguments(tmp_path, gradient_accumulation_steps=2, **schedule, **options)
        trainer = cls(model, args, train_dataset=data, eval_dataset=data, compute_metrics=metrics)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    assert_same_outputs(seen[5:], seen[:5], 1e-4)
    assert_all_fused(trainer)


def test_auto_find_batch_size(tmp_path):
    class Cramped(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            if len(inputs["input_ids"]) > 4:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return (loss, outputs) if return_outputs else loss

    results = []
    for cls in stock_and_lean(Cramped):
        model, data = task("causal")
        args = arguments(tmp_path, per_device_train_batch_size=5, auto_find_batch_size=True)
        trainer = cls(model, args, train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    assert_all_fused(trainer)
    assert carries_no_hooks(model)


def test_router_logits(tmp_path):
    results = []
    experts = {"family": "Mixtral", "num_local_experts": 3, "output_router_logits": True}
    for cls in stock_and_lean():
        model, data = task("causal", examples=12, **experts)
        trainer = cls(model, arguments(tmp_path), train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    assert_all_fused(trainer)
    balance, logits, routing = results[1][1].predictions
    for fuse_head in (True, False):
        lean = LeanConfig(predictions="argmax", fuse_head=fuse_head)
        found = cls(model, arguments(tmp_path), lean=lean).predict(data).predictions
        assert_same_outputs(found, (balance, logits.argmax(-1), routing))


class Wrapper(torch.nn.Module):
    """Returns `wrap(outputs of a language model)`."""

    def __init__(self, wrap):
        super().__init__()
        self.inner, self.data = task("causal")
        self.wrap = wrap

    def forward(self, input_ids):
        return self.wrap(self.inner(input_ids, use_cache=True))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda outputs: outputs.logits,
        lambda outputs: {"inner": BaseModelOutput(outputs.logits)},
        lambda outputs: ({"logits": outputs.logits},),
    ],
    ids=["bare tensor", "nested ModelOutput", "nested dict"],
)
@pytest.mark.parametrize("fuse_head", [True, False])
def test_logits_are_found_wherever_a_model_puts_them(tmp_path, wrap, fuse_head):
    def logits_in(outputs):
        return outputs if isinstance(outputs, np.ndarray) else next(iter(outputs.values()))

    model, args = Wrapper(wrap), arguments(tmp_path)
    expected = transformers.Trainer(model, args).predict(model.data).predictions
    whole, best = (
        leantrainer.Trainer(model, args, lean=LeanConfig(predictions=mode, fuse_head=fuse_head))
        .predict(model.data)
        .predictions
        for mode in ("logits", "argmax")
    )
    assert_same_outputs(whole, expected)
    assert_same_outputs(logits_in(best), logits_in(expected).argmax(-1))


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCAB, 8)
        self.classify, self.project = torch.nn.Linear(8, 3), torch.nn.Linear(8, 6)

    def forward(self, input_ids):
        pooled = self.embed(input_ids).mean(1)
        return self.classify(pooled), self.project(pooled)


@pytest.mark.parametrize("fuse_head", [True, False])
def test_an_embedding_beside_the_logits_is_not_reduced(tmp_path, fuse_head):
    model, data, args = Embedder(), task("single")[1], arguments(tmp_path)
    logits, embeddings = transformers.Trainer(model, args).predict(data).predictions
    lean = LeanConfig(predictions="argmax", fuse_head=fuse_head)
    found = leantrainer.Trainer(model, args, lean=lean).predict(data).predictions
    assert_same_outputs(found, (logits.argmax(-1), embeddings))


def test_a_guessed_head_that_cannot_fuse_says_why(tmp_path):
    trainer = leantrainer.Trainer(Embedder().double(), arguments(tmp_path))
    trainer.predict(task("single")[1])
    assert "torch.float64" in str(trainer.lean_report())


def test_a_cache_inside_a_nested_output_is_dropped(tmp_path):
    model = Wrapper(lambda outputs: {"inner": outputs, "pair": [outputs.past_key_values, 1]})
    inner, pair = leantrainer.Trainer(model, arguments(tmp_path)).predict(model.data).predictions
    assert list(inner) == ["logits"] and inner.logits.shape[::2] == (14, VOCAB)
    assert_same_outputs(pair, [np.ones(4, np.int64)])


@contextlib.contextmanager
def other_weights(model):
    """Swaps weights as moving-average libraries do: through `.data`, which autograd cannot see."""
    saved = [weight.detach().clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.data.mul_(0.5)
    yield
    for weight, value in zip(model.parameters(), saved, strict=True):
        weight.data.copy_(value)


class SwapsInPredictionStep(transformers.Trainer):
    def prediction_step(self, model, *args, **kwargs):
        with other_weights(model):
            return super().prediction_step(model, *args, **kwargs)


class LearnsFromATeacher(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        with torch.no_grad(), other_weights(model):
            teacher = model(inputs["input_ids"])
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        loss = loss + (outputs.logits - teacher.logits).square().mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(("vocab", "batch"), [(VOCAB, 1), (20000, 1), (20000, 4)])
@pytest.mark.parametrize("subclass", [SwapsInPredictionStep, LearnsFromATeacher])
def test_weights_swapped_around_a_forward_pass(tmp_path, subclass, vocab, batch):
    results = []
    for cls in stock_and_lean(subclass):
        model, data = task("causal", examples=8, vocab_size=vocab)
        args = arguments(tmp_path, per_device_eval_batch_size=batch)
        trainer = cls(model, args, train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    is_copy_too_dear = (vocab, batch) == (20000, 1)
    assert ("a safe copy of its weight" in str(trainer.lean_report())) == is_copy_too_dear


def test_a_subclass_that_wraps_the_loop_and_edits_each_step(tmp_path):
    class Wrapping(transformers.Trainer):
        def evaluation_loop(self, dataloader, description, **options):
            output = super().evaluation_loop(dataloader, description, **options)
            output.metrics["test_rows"] = len(output.predictions)
            return output

        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            loss, logits, labels = super().prediction_step(model, inputs, False, ignore_keys)
            return loss.cpu(), logits[:, -1], labels.cpu()

    results = []
    for cls in stock_and_lean(Wrapping):
        model, data = task("causal")
        trainer = cls(model, arguments(tmp_path), train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data)))
    assert_same_run(results)
    assert_all_fused(trainer)
    assert results[1][1].metrics["test_rows"] == 14


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_loop_of_the_users_own_is_reported(tmp_path, method):
    class OwnLoop(transformers.Trainer):
        def evaluation_loop(self, dataloader, *args, **kwargs):
            return transformers.trainer_utils.EvalLoopOutput(None, None, {}, len(dataloader))

    model, args = Scripted(lambda index: (index,)), arguments(tmp_path)
    trainer = leantrainer.make_lean(OwnLoop)(model, args)
    getattr(trainer, method)(indices(4))
    assert "a loop of its own" in str(trainer.lean_report())
    reducing = leantrainer.make_lean(OwnLoop)(model, args, lean=LeanConfig(predictions="argmax"))
    with pytest.raises(RuntimeError, match="'argmax' cannot be given"):
        getattr(reducing, method)(indices(4))


@pytest.mark.parametrize("name", ["TrainingArguments", "Seq2SeqTrainingArguments"])
def test_the_arguments_are_stocks_own_classes(name):
    assert getattr(leantrainer, name) is getattr(transformers, name)
