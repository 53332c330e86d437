import cProfile
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import leantrainer
from experiments import (
    BERT,
    DROPOUT,
    PADDED,
    arguments,
    assert_same_outputs,
    flat_weights,
    long_task,
    padded_task,
)
from leantrainer import LeanConfig
from scarcity import after, fail, first_layer, train_both

pytestmark = pytest.mark.usefixtures("packed_at_any_size")


def trimmed_steps(tmp_path, build, **options):
    return train_both(tmp_path, build, lambda model: None, **options).lean_report()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "name", ["causal", "masked", "seq2seq", "single", "multi", "regression", "tokens"]
)
def test_padding_is_not_computed(tmp_path, name, side):
    counts = []

    def watch(model):
        after(
            first_layer(model), lambda out: out.requires_grad and counts.append(out[..., 0].numel())
        )

    trainer = train_both(tmp_path, lambda: padded_task(name, side), watch)
    assert trainer.lean_report().skipped["padding"] == 3
    assert counts and max(counts) <= 4 * 9


@pytest.mark.parametrize(
    ("build", "lean"),
    [
        (lambda: padded_task("causal", label=0), None),
        (lambda: padded_task("single"), LeanConfig(trim_padding=False)),
    ],
    ids=["labelled", "off"],
)
def test_padding_that_must_stay(tmp_path, build, lean):
    assert trimmed_steps(tmp_path, build, lean=lean).skipped["padding"] == 0


def other_model(kind, **options):
    data = padded_task("single")[1]
    config = transformers.AutoConfig.for_model(kind, **BERT | options, num_labels=3)
    return transformers.AutoModelForSequenceClassification.from_config(config), data


def pooled_without_a_mask():
    model, data = padded_task("single")
    model.bert.register_forward_hook(
        lambda _, inputs, out: out.__setitem__("pooler_output", out[0].mean(1))
    )
    model.classifier.weight.data.zero_()  # so that neither the logits nor the loss give it away
    return model, data


@pytest.mark.parametrize(
    "build",
    [
        lambda: padded_task("spans"),
        lambda: other_model("convbert", embedding_size=16),
        lambda: other_model("llama", pad_token_id=1),
        pooled_without_a_mask,
    ],
    ids=["softmax over positions", "convolution", "another pad id", "pooling"],
)
def test_models_that_see_their_padding_keep_it(tmp_path, build):
    report = trimmed_steps(tmp_path, build)
    assert report.skipped["padding"] == 0
    assert "padding" in {fallback.part for fallback in report.fallbacks}


@pytest.mark.parametrize(
    ("name", "trimmed"), [("single", 4), ("tokens", 0), ("causal", 0), ("seq2seq", 0)]
)
def test_predictions_keep_stocks_shape(tmp_path, name, trimmed):
    model, data = padded_task(name)
    stock, lean = (
        cls(model, arguments(tmp_path)) for cls in (transformers.Trainer, leantrainer.Trainer)
    )
    assert_same_outputs(lean.predict(data)[:2], stock.predict(data)[:2])
    assert lean.lean_report().skipped["padding"] == trimmed
    assert lean.evaluate(data)["eval_loss"] == pytest.approx(
        stock.evaluate(data)["eval_loss"], rel=1e-5
    )
    assert lean.lean_report().skipped["padding"] == trimmed + 4


class Pooling(transformers.Trainer):
    """Scores each row against the others."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mask = inputs["attention_mask"]
        pooled = self.pool(model.bert(inputs["input_ids"], mask)[0], mask[..., None])
        loss = F.cross_entropy(
            pooled @ pooled.T / 20, torch.arange(len(pooled), device=mask.device)
        )
        return (loss, {"pooled": pooled}) if return_outputs else loss


def pooling(pool):
    return type("Pooled", (Pooling,), {"pool": pool})


def masked_mean(trainer, states, mask):
    return (states * mask).sum(1) / mask.sum(1)


def test_a_custom_loss_is_watched_for_a_step_and_then_skips_its_padding(tmp_path):
    report = trimmed_steps(tmp_path, lambda: padded_task("single"), cls=pooling(masked_mean))
    assert report.skipped["padding"] == 2


@pytest.mark.parametrize(
    ("pool", "trimmed"),
    [
        (lambda trainer, states, mask: states.mean(1), 0),
        (lambda trainer, states, mask: states[:, 0] * states.detach().std(), 0),
        (
            lambda trainer, states, _: (
                states.mean(1) if trainer.state.global_step > 1 else states[:, 0]
            ),
            1,
        ),
        (lambda trainer, states, _: vars(trainer).update(kept=states.detach()) or states[:, 0], 0),
    ],
    ids=["unmasked", "without a gradient", "from the third step", "kept"],
)
def test_a_custom_loss_that_reads_the_padding_gets_it(tmp_path, pool, trimmed):
    report = trimmed_steps(tmp_path, lambda: padded_task("single"), cls=pooling(pool))
    assert report.skipped["padding"] == trimmed and "depends on it" in str(report)


@pytest.mark.parametrize(
    "copy",
    [torch.tensor, torch.autograd.Variable, lambda states: states.as_subclass(torch.Tensor)],
    ids=["tensor", "Variable", "as_subclass"],
)
@pytest.mark.parametrize("first_step", [0, 2])
def test_a_copy_that_no_tensor_subclass_sees_is_a_read(tmp_path, copy, first_step):
    def pool(trainer, states, mask):
        is_due = trainer.state.global_step >= first_step
        return states[:, 0] + (copy(states.detach()).mean(1) if is_due else 0)

    assert (
        trimmed_steps(tmp_path, lambda: padded_task("single"), cls=pooling(pool)).skipped["padding"]
        == first_step // 2
    )


def exported(states):
    return torch.from_dlpack(to_dlpack(states.detach()))


@pytest.mark.parametrize("copy", [exported, torch.tensor, torch.detach])
@pytest.mark.parametrize("first_step", [0, 2])
def test_a_loss_that_logs_may_begin_to_read_the_padding(tmp_path, copy, first_step):
    def pool(trainer, states, mask):
        trainer.log({"step": 1.0})  # so the step cannot be run again
        if trainer.state.global_step < first_step:
            return states[:, 0]
        return states[:, 0] + copy(states).mean(1) + states.mean(1)

    report = trimmed_steps(tmp_path, lambda: padded_task("single"), cls=pooling(pool))
    assert report.skipped["padding"] == first_step // 2


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize(
    "figure", [torch.max, torch.std, lambda z: z.softmax(-1).amax(-1).mean(), lambda z: z[0, -1, 0]]
)
def test_a_figure_of_the_logits_that_is_logged_now_and_then(tmp_path, figure, after_backward):
    figures = []

    class Logging(transformers.Trainer):
        def note(self, logits):
            self.log({"step": 1.0})
            if self.state.global_step == 2:
                figures.append(figure(logits).item())

        def training_step(self, model, inputs, num_items_in_batch=None):
            outputs = model(**self._prepare_inputs(inputs))
            after_backward or self.note(outputs.logits)
            self.accelerator.backward(outputs.loss)
            after_backward and self.note(outputs.logits)
            return outputs.loss.detach()

    report = trimmed_steps(tmp_path, lambda: padded_task("causal"), cls=Logging, max_steps=4)
    assert report.skipped["padding"] == 1
    assert figures[1] == pytest.approx(figures[0], rel=1e-4)


def test_a_profiler_keeps_its_hook_and_the_padding(tmp_path):
    with cProfile.Profile():
        hook = sys.getprofile()
        report = trimmed_steps(tmp_path, lambda: padded_task("single"), cls=pooling(masked_mean))
        assert sys.getprofile() is hook
    assert report.skipped["padding"] == (0 if hook else 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states):
        return states.view_as(states)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def through_an_earlier_view(states, mask):
    states = states * 2
    first = states[:, 0]
    states /= states.detach().norm()
    return first


def changing_in_mid_run(folder, later):
    def pool(trainer, states, mask):
        return later(states, mask) if trainer.state.global_step > 1 else states[:, 0]

    return trimmed_steps(folder, lambda: padded_task("single"), cls=pooling(pool))


@pytest.mark.parametrize(
    "later",
    [
        lambda states, mask: masked_mean(None, Reversed.apply(states), mask),
        lambda states, mask: checkpoint(masked_mean, None, states, mask, use_reentrant=True),
        lambda states, mask: states.register_hook(torch.neg) and states[:, 0],
    ],
    ids=["custom function", "reentrant checkpoint", "hook"],
)
def test_a_loss_may_begin_to_shape_its_gradient_in_mid_run(tmp_path, later):
    assert changing_in_mid_run(tmp_path, later).skipped["padding"] >= 1


@pytest.mark.parametrize(
    "later", [lambda states, mask: Reversed.apply(states).mean(1), through_an_earlier_view]
)
def test_a_read_in_mid_run_that_cannot_be_served_names_the_setting(tmp_path, later):
    with pytest.raises(RuntimeError, match="trim_padding=False"):
        changing_in_mid_run(tmp_path, later)


def test_prediction_under_a_custom_loss_skips_padding(tmp_path):
    model, data = padded_task("single")
    cls = pooling(masked_mean)
    stock, lean = (made(model, arguments(tmp_path)) for made in (cls, leantrainer.make_lean(cls)))
    assert_same_outputs(lean.predict(data)[:2], stock.predict(data)[:2])
    assert lean.lean_report().skipped["padding"] == 3


def test_predictions_of_padded_tokens_in_micro_batches(tmp_path):
    model, data = padded_task("tokens")
    stock, lean = (
        cls(model, arguments(tmp_path)) for cls in (transformers.Trainer, leantrainer.Trainer)
    )
    expected = stock.predict(data)
    after(first_layer(model), lambda output: output.shape[:2].numel() > PADDED and fail())
    assert_same_outputs(lean.predict(data)[:2], expected[:2])


def test_such_a_copy_in_a_later_batch_of_a_prediction(tmp_path):
    def pool(trainer, states, mask):
        return states[:, 0] if len(states) == 4 else torch.tensor(states).mean(1)

    model, data = padded_task("single")
    cls = pooling(pool)
    stock, lean = (made(model, arguments(tmp_path)) for made in (cls, leantrainer.make_lean(cls)))
    assert_same_outputs(lean.predict(data)[:2], stock.predict(data)[:2])
    assert lean.lean_report().skipped["padding"] == 2


def test_big_bird_keeps_its_sparse_attention(tmp_path):
    sparse = {"attention_type": "block_sparse", "block_size": 2, "num_random_blocks": 1}
    trainer = train_both(tmp_path, lambda: other_model("big_bird", **sparse), id)
    assert trainer.model.bert.attention_type == "block_sparse"


def test_an_empty_row_keeps_its_padding(tmp_path):
    def build():
        model, data = padded_task("single", examples=4, attn_implementation="eager")
        data[0]["attention_mask"].zero_()
        return model, data

    train_both(tmp_path, build, id)


def test_a_shortage_during_the_probe_is_no_verdict(tmp_path):
    calls = iter(range(999))
    trainer = train_both(
        tmp_path,
        lambda: padded_task("single"),
        lambda model: after(first_layer(model), lambda _: next(calls) or fail()),
    )
    assert trainer.lean_report().skipped["padding"] == 2


def long_tailed(**options):
    """One long row among short ones, padded to the longest, as a collator would."""
    model, data = long_task(
        "single", 32, 384, layers=1, width=8, hidden_size=256, initializer_range=0.02, **options
    )
    for index, example in enumerate(data):
        example["attention_mask"] = (torch.arange(384) < (384 if index == 5 else 8 + index)).long()
    return model, data


def test_a_seeded_run_with_dropout_repeats(tmp_path):
    def run():
        model, data = long_tailed(**DROPOUT["single"])
        trainer = leantrainer.Trainer(
            model,
            arguments(tmp_path, per_device_train_batch_size=32, max_steps=1),
            train_dataset=data,
        )
        trainer.train()
        assert trainer.lean_report().skipped["padding"] == 1
        return flat_weights(model)

    assert torch.equal(run(), run())
