"""When predictions are kept as the head's input, and that they are then stock's."""

import copy
import inspect
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import arguments, assert_same_outputs, carries_no_hooks, padded_task, task
from leantrainer.base.nested import leaves, map_leaves
from leantrainer.evaluation.lazy.array import LazyArray, view_in
from no_room import CLASSES, cramped, small_disk
from two_processes import run_in_two_processes

LAZY = cramped(predictions="lazy")


def built(predictions):
    return map_leaves(lambda _, x: np.array(x) if type(x) is LazyArray else x, predictions)


def lazy_ones(predictions):
    return [leaf for _, leaf in leaves(predictions) if type(leaf) is LazyArray]


def predict_both(folder, model, data, lean=LAZY, mixin=object, hook=None, **options):
    """Our trainer, its predictions, and stock's."""

    def trainer(base, **own):
        cls = type("Custom", (base,) if mixin is object else (mixin, base), {})
        args = arguments(folder, **options)
        return cls(copy.deepcopy(model), args, preprocess_logits_for_metrics=hook, **own)

    expected = trainer(transformers.Trainer).predict(data)
    ours = trainer(leantrainer.Trainer, lean=lean)
    with small_disk():
        found = ours.predict(data)
    assert_same_outputs(found.label_ids, expected.label_ids)
    return ours, found.predictions, expected.predictions


def check(*args, tolerance=1e-5, **options):
    trainer, found, expected = predict_both(*args, **options)
    assert lazy_ones(found)
    assert_same_outputs(built(found), expected, tolerance)
    for lazy in lazy_ones(found):
        real = np.array(lazy)
        best = np.take_along_axis(real, lazy.argmax(-1, keepdims=True), -1)
        np.testing.assert_allclose(best[..., 0], real.max(-1), tolerance, tolerance)
    return trainer, found


def ragged(lengths, examples_each=4):
    model, data = task("causal", len(lengths) * examples_each - 1, vocab_size=CLASSES)
    cut = np.repeat(lengths, examples_each)
    return model, [{k: v[:n] for k, v in row.items()} for row, n in zip(data, cut, strict=False)]


@pytest.mark.parametrize("name", ["tied", "capped", "scaled", "masked", "seq2seq", "single"])
def test_each_kind_of_head_gives_stocks_logits(tmp_path, name):
    trainer, _ = check(tmp_path, *task(name))
    assert not trainer.lean_report().fallbacks and carries_no_hooks(trainer.model)


def test_skipped_padding_and_rows_without_labels_are_computed(tmp_path):
    model, data = padded_task("causal")
    check(tmp_path, model, data)
    check(tmp_path, model, [{"input_ids": row["input_ids"]} for row in data])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_logits_keep_stocks_dtype_and_loss(tmp_path, dtype):
    model, data = task("causal")
    _, lazy = check(tmp_path, model.to(dtype), data, tolerance=2 * torch.finfo(dtype).eps)

    def metric(result):
        labels = torch.tensor(result.label_ids)
        ours = torch.tensor(result.predictions).float().mT
        real = torch.from_numpy(np.array(lazy)).float().mT
        torch.testing.assert_close(*(F.cross_entropy(x, labels) for x in (ours, real)))
        return {}

    leantrainer.Trainer(model, arguments(tmp_path), compute_metrics=metric, lean=LAZY).evaluate(
        data
    )


def test_mixed_precision_gives_stocks_logits(tmp_path):
    options = {"fp16": True} if torch.cuda.is_available() else {"bf16": True, "use_cpu": True}
    check(tmp_path, *task("causal"), tolerance=2 * torch.finfo(torch.bfloat16).eps, **options)


@pytest.mark.two_gpus
def test_data_parallel_gives_stocks_logits(tmp_path):
    check(tmp_path, *ragged([9, 9, 9, 9]), cramped(), per_device_eval_batch_size=2)


def test_ragged_batches_are_padded_as_stock_pads_them(tmp_path):
    check(tmp_path, *ragged([5, 9, 2, 7]))


def test_batches_kept_apart_share_one_cache_of_tiles(tmp_path):
    _, found = check(tmp_path, *ragged([5, 9, 2, 7]), eval_do_concat_batches=False)
    assert len(found) == 4 and len(view_in(found[0]).stored.head.recent_tiles) == 2


def test_only_the_logits_of_a_tuple_are_lazy(tmp_path):
    model, data = task("causal", output_hidden_states=True)
    _, found = check(tmp_path, model, data)
    assert len(lazy_ones(found)) == 1 and type(found[1][0]) is np.ndarray
    check(tmp_path, model, data, hook=lambda outputs, _: {"shifted": outputs[0][:, :-1]})


def test_what_fits_stays_a_real_array(tmp_path):
    for lean in (leantrainer.LeanConfig(), cramped(host_memory="4MiB")):
        _, found, expected = predict_both(tmp_path, *ragged([5, 9, 2, 7]), lean)
        assert_same_outputs(found, expected)


def test_what_fits_nowhere_turns_lazy_and_the_report_says_so(tmp_path):
    trainer, _ = check(tmp_path, *ragged([9, 9]), cramped())
    assert "kept as the head's input" in str(trainer.lean_report())


def test_logits_that_outgrow_their_room_turn_lazy_midway(tmp_path):
    model, data = ragged([2, 2, 9, 3])
    check(tmp_path, model, data, cramped(host_memory="1MiB"))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    check(tmp_path, model, Stream(), cramped(host_memory="1MiB"))


def test_they_stay_right_after_training_goes_on(tmp_path):
    model, data = task("tied")
    trainer, found, expected = predict_both(tmp_path, model, data)
    trainer.train_dataset = data
    trainer.train()
    assert not np.allclose(np.array(trainer.predict(data).predictions), expected, atol=1e-2)
    del trainer
    assert_same_outputs(built(found), expected)


class ReadsTheLogits:
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(inputs["input_ids"])
        loss = outputs.logits.softmax(-1).square().mean()
        return (loss, outputs) if return_outputs else loss


def test_logits_that_a_custom_loss_has_built_can_be_lazy(tmp_path):
    check(tmp_path, *ragged([9, 9]), cramped(), ReadsTheLogits)


@pytest.mark.parametrize(
    ("lengths", "dtype", "mixin"),
    [
        ([1, 9, 7, 1], torch.float32, object),  # the fusion builds the logits of so few rows
        ([9, 1], torch.float16, object),
        ([9, 9], torch.float32, ReadsTheLogits),
    ],
)
def test_a_head_with_lora_gives_stocks_logits(tmp_path, lengths, dtype, mixin):
    peft = pytest.importorskip("peft")
    model, data = ragged(lengths)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=12,
        target_modules=["lm_head"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(model.to(dtype), lora)
    tolerance = max(8 * torch.finfo(dtype).eps, 1e-5)  # stock rounds two terms of up to 8
    trainer, found = check(tmp_path, model, data, LAZY, mixin, tolerance=tolerance)
    before = built(found)
    for weight in trainer.model.parameters():
        weight.data.zero_()
    assert_same_outputs(built(found), before, 0)
    assert carries_no_hooks(trainer.model)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        (torch.float32, lambda logits, _: logits.log_softmax(-1)),
        (torch.float32, lambda logits, _: logits.flip(0)),
        (torch.bfloat16, lambda logits, _: logits.float().clamp(max=1e9) * 1.002),
    ],
)
def test_changed_logits_are_not_taken_for_the_heads(tmp_path, dtype, change):
    model, data = task("causal")
    trainer, found, expected = predict_both(tmp_path, model.to(dtype), data, hook=change)
    assert_same_outputs(found, expected, 2 * torch.finfo(dtype).eps + 1e-5)
    assert "no output is just what a linear head gave" in str(trainer.lean_report())


def test_a_head_that_changes_between_batches_is_refused(tmp_path):
    class Drifts:
        def prediction_step(self, model, *args, **kwargs):
            self.model.lm_head.weight.data[5] += 1
            return super().prediction_step(model, *args, **kwargs)

    with pytest.raises(RuntimeError, match="in batch 2 the same weights do not give it"):
        predict_both(tmp_path, *task("causal"), mixin=Drifts)
    fitting = cramped(host_memory="4MiB")
    assert_same_outputs(*predict_both(tmp_path, *ragged([9, 9]), fitting, Drifts)[1:])


def test_a_metric_that_raises_leaves_numpy_and_torch_as_they_were(tmp_path):
    model, data = task("causal")
    trainer = leantrainer.Trainer(model, arguments(tmp_path), compute_metrics=abs, lean=LAZY)
    with pytest.raises(TypeError):
        trainer.evaluate(data)
    assert all(map(inspect.isbuiltin, (np.array, np.asarray, torch.from_numpy)))


@pytest.mark.cpu_only("it starts CPU processes")
def test_two_processes_give_stocks_logits(tmp_path):
    run = run_in_two_processes(__file__, tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr


if __name__ == "__main__":
    for settings in (LAZY, cramped(host_memory="1MiB")):
        # The second process has the long batch, and the last one is filled with a repeat.
        model, data = ragged([2, 2, 3, 9, 3, 2], examples_each=2)
        check(sys.argv[1], model, data, settings, per_device_eval_batch_size=2, use_cpu=True)
    check(sys.argv[1], *task("seq2seq"), use_cpu=True)


def test_the_report_says_what_the_lazy_predictions_spared(tmp_path):
    trainer, found = check(tmp_path, *task("causal", vocab_size=CLASSES))
    report = trainer.lean_report()
    assert found.nbytes <= report.last_evaluation.whole_bytes < 1.5 * found.nbytes
    for shown in (str(report), report._repr_html_()):
        assert "of predictions out of" in shown and "They are lazy" in shown
