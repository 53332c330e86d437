import errno
import os
import signal

import numpy as np
import pytest
import torch
import transformers

import leantrainer
from experiments import (
    GROUPED_BY_LENGTH,
    LENGTH,
    TASKS,
    VOCAB,
    arguments,
    assert_all_fused,
    assert_same_outputs,
    carries_no_hooks,
    task,
)
from leantrainer import EvalAccumulatorCallback, LeanConfig
from no_room import small_disk


def trainers(tmp_path, name, lean=None, model_options=None, trainer_options=None, **options):
    model, data = task(name, **model_options or {})
    shared = {"model": model, "args": arguments(tmp_path, **options), **(trainer_options or {})}
    return transformers.Trainer(**shared), leantrainer.Trainer(**shared, lean=lean), data


@pytest.mark.parametrize("name", sorted(TASKS))
def test_predict_gives_what_stock_gives(tmp_path, name):
    stock, lean, data = trainers(tmp_path, name, LeanConfig(scratch="8KiB"))
    expected, found = stock.predict(data), lean.predict(data)
    assert_same_outputs(found.predictions, expected.predictions)
    assert_same_outputs(found.label_ids, expected.label_ids)
    assert found.metrics.keys() == expected.metrics.keys()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    assert bool(lean.lean_report().fallbacks) == (name == "spans")
    assert carries_no_hooks(lean.model)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"eval_do_concat_batches": False}, 1e-5),
        ({"eval_accumulation_steps": 2}, 1e-5),
        ({"include_for_metrics": ["inputs", "loss"]}, 1e-5),
        ({"dataloader_drop_last": True}, 1e-5),
        ({"bf16_full_eval": True, "use_cpu": True}, 0.02),
        ({"bf16": True, "use_cpu": True}, 0.02),
        ({"fp16_full_eval": True}, 0.003),
    ],
    ids=str,
)
def test_compute_metrics_gets_what_stock_gives_it(tmp_path, options, tolerance):
    seen = []

    def metrics(prediction):
        seen.append(
            [prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses]
        )
        return {}

    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("causal")
        for index, example in enumerate(data):  # each batch has a length of its own
            example.update(
                {key: value[: (5, 9, 3, 7)[index // 4]] for key, value in example.items()}
            )
        trainer = cls(model, arguments(tmp_path, **options), compute_metrics=metrics)
        trainer.evaluate(data)
    assert_same_outputs(seen[1], seen[0], tolerance)
    assert_all_fused(trainer)


def test_later_batches_take_one_pass_for_loss_and_predictions(tmp_path):
    for mode, operation in (("logits", "predictions"), ("argmax", "argmax"), ("topk", "topk")):
        _, lean, data = trainers(tmp_path, "causal", LeanConfig(predictions=mode))
        lean.predict(data)
        plans = {f.plan: n for f, n in lean.lean_report().fused.items() if f.operation == operation}
        assert plans == {"sweep": 1, "with the loss": 3}


def test_logits_streamed_early_are_dropped_when_a_hook_changes_its_mind(tmp_path):
    def hook(logits, labels):
        return logits if len(logits) == 4 else logits[:, :2] * 3

    stock, lean, data = trainers(
        tmp_path, "causal", trainer_options={"preprocess_logits_for_metrics": hook}
    )
    assert_same_outputs(lean.predict(data).predictions, stock.predict(data).predictions)


@pytest.mark.parametrize("fuse_head", [True, False])
@pytest.mark.parametrize("name", ["capped", "single", "seq2seq", "spans"])
def test_argmax_and_topk(tmp_path, name, fuse_head):
    stock, argmax, data = trainers(
        tmp_path, name, LeanConfig(predictions="argmax", fuse_head=fuse_head)
    )
    _, topk, _ = trainers(
        tmp_path, name, LeanConfig(predictions="topk", top_k=4, fuse_head=fuse_head)
    )
    logits, best, top = (trainer.predict(data).predictions for trainer in (stock, argmax, topk))
    if name == "seq2seq":
        assert_same_outputs(best[1], logits[1])
    if name in ("seq2seq", "spans"):
        position = int(name == "spans")
        logits, best, top = logits[position], best[position], top[position]
    assert_same_outputs(best, logits.argmax(-1))
    expected = torch.from_numpy(logits).topk(min(4, logits.shape[-1]))
    assert_same_outputs(top, (expected.values.numpy(), expected.indices.numpy()))


def test_argmax_of_a_regression_is_refused(tmp_path):
    _, lean, data = trainers(tmp_path, "regression", LeanConfig(predictions="argmax"))
    with pytest.raises(ValueError, match="needs several classes"):
        lean.predict(data)


@pytest.mark.parametrize(
    "hook",
    [
        lambda logits, _: logits.argmax(-1),
        lambda logits, _: torch.argmax(logits[:, :-1], dim=-1),
        lambda logits, _: tuple(logits.max(-1)),
    ],
)
def test_a_users_argmax_is_fused(tmp_path, hook):
    stock, lean, data = trainers(
        tmp_path, "masked", trainer_options={"preprocess_logits_for_metrics": hook}
    )
    assert_same_outputs(lean.predict(data).predictions, stock.predict(data).predictions)
    assert_all_fused(lean)


def test_batch_eval_metrics_gets_plain_tensors(tmp_path):
    calls = []

    def metrics(prediction, compute_result):
        assert type(prediction.predictions) is torch.Tensor
        calls.append((prediction.predictions.cpu().numpy(), compute_result))
        return {"calls": len(calls)}

    stock, lean, data = trainers(
        tmp_path, "causal", None, None, {"compute_metrics": metrics}, batch_eval_metrics=True
    )
    stock.evaluate(data)
    assert lean.evaluate(data)["eval_calls"] == 8
    assert_same_outputs(calls[4:], calls[:4])


def test_iterable_empty_and_several_data_sets(tmp_path):
    stock, lean, data = trainers(
        tmp_path, "causal", LeanConfig(host_memory="40KB", spill_dir=tmp_path)
    )

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    assert_same_outputs(lean.predict(Stream()).predictions, stock.predict(Stream()).predictions)
    assert lean.lean_report().last_evaluation.disk_bytes >= len(data) * LENGTH * VOCAB * 4
    empty = lean.predict([])
    assert empty.predictions is None and "test_loss" not in empty.metrics
    sets = {"a": data[:5], "b": data[5:]}
    found, expected = lean.evaluate(sets), stock.evaluate(sets)
    for key in ("eval_a_loss", "eval_b_loss"):
        assert found[key] == pytest.approx(expected[key], rel=1e-5)


def test_the_callback_works_on_a_stock_trainer_until_it_is_removed(tmp_path):
    stock, _, data = trainers(tmp_path, "causal")
    bystander, _, _ = trainers(tmp_path, "causal")
    logits = stock.predict(data).predictions
    callback = EvalAccumulatorCallback(stock, LeanConfig(predictions="argmax"))
    stock.add_callback(callback)
    assert_same_outputs(stock.predict(data).predictions, logits.argmax(-1))
    assert_all_fused(callback)
    assert_same_outputs(bystander.predict(data).predictions, logits)
    stock.remove_callback(callback)
    assert_same_outputs(stock.predict(data).predictions, logits)


def mapped_files(folder):
    with open("/proc/self/maps") as maps:
        return [line for line in maps if str(folder) in line]


def test_ctrl_c_leaves_no_file_and_a_usable_trainer(tmp_path):
    spill = tmp_path / "spill"
    stock, lean, data = trainers(tmp_path, "causal", LeanConfig(host_memory=0, spill_dir=spill))

    class Interrupt(transformers.TrainerCallback):
        def on_prediction_step(self, *args, **kwargs):
            assert mapped_files(spill)
            os.kill(os.getpid(), signal.SIGINT)

    lean.add_callback(Interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as kept_like_a_notebook_does:
        lean.predict(data)
    signal.signal(signal.SIGINT, previous)
    assert kept_like_a_notebook_does.tb
    assert not list(spill.iterdir()) and not mapped_files(spill) and carries_no_hooks(lean.model)
    lean.remove_callback(Interrupt)
    assert_same_outputs(lean.predict(data).predictions, stock.predict(data).predictions)


@pytest.mark.parametrize(
    ("hook", "size"),
    [(lambda logits, _: logits.softmax(-1), "17.6 TiB"), (None, "9.0 GiB")],
    ids=["whole", "the head's input"],
)
def test_a_result_too_large_for_the_disk_is_refused_after_one_batch(tmp_path, hook, size):
    config = LeanConfig(spill_dir=tmp_path, host_memory="2GiB")
    options = {"preprocess_logits_for_metrics": hook}
    _, lean, data = trainers(tmp_path, "causal", config, {"vocab_size": 32000}, options)
    fetched = []

    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 2**24

        def __getitem__(self, index):
            fetched.append(index)
            return data[0]

    with small_disk(2**31), pytest.raises(OSError, match=f"{size}.*argmax") as refusal:
        lean.predict(Endless())
    assert refusal.value.errno in (errno.ENOSPC, errno.EFBIG) and len(fetched) <= 8
    assert len(lean.predict(data).predictions) == len(data)


def test_a_batch_with_no_labels_has_no_weight(tmp_path, caplog):
    stock, lean, data = trainers(tmp_path, "masked", logging_nan_inf_filter=False)
    blank = [{**example, "labels": torch.full((LENGTH,), -100)} for example in data[:4]]
    expected = stock.evaluate(data[:8])["eval_loss"]
    assert lean.evaluate(data[:4] + blank + data[4:8])["eval_loss"] == pytest.approx(
        expected, rel=1e-5
    )
    assert "no label other than -100" in caplog.text
    lean.model.cls.predictions.bias.data.fill_(np.nan)
    assert np.isnan(lean.evaluate(data[:4] + blank)["eval_loss"])


def test_predict_keeps_the_order_under_length_grouping(tmp_path):
    stock, _, data = trainers(tmp_path, "single", model_options={"examples": 40})
    _, lean, _ = trainers(tmp_path, "single", **GROUPED_BY_LENGTH)
    assert_same_outputs(lean.predict(data).predictions, stock.predict(data).predictions)


def test_a_dominant_output_is_named_once(tmp_path, caplog):
    options = {
        "examples": 600,
        "output_attentions": True,
        "attn_implementation": "eager",
        "num_attention_heads": 8,
    }
    _, lean, data = trainers(
        tmp_path, "single", model_options=options, per_device_eval_batch_size=200
    )
    for _ in range(2):
        _, attentions = lean.predict(data).predictions
    [note] = [message for message in caplog.messages if "ignore_keys=['attentions']" in message]
    assert f"{attentions[0].nbytes / 2**20:.1f} MiB" in note
    assert lean.predict(data, ignore_keys=["attentions"]).predictions.shape == (600, 3)
