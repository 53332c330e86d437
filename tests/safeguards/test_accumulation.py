"""Accumulated batches give the update of one large batch wherever the loss is a library's own."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import BERT, arguments, assert_near, padded_task, task, weight_update
from scarcity import fail_times, limit_rows

pytestmark = pytest.mark.usefixtures("packed_at_any_size")
ROWS = 8


def run(folder, cls, steps, build, prepare=id, loss=None, rows=ROWS, **options):
    model, data = build()
    gpus = max(torch.cuda.device_count(), 1)
    sizes = {"per_device_train_batch_size": rows // (steps * gpus), "max_steps": 2}
    args = arguments(folder, gradient_accumulation_steps=steps, **sizes | options)
    trainer = cls(model, args, train_dataset=data[:ROWS], compute_loss_func=loss)
    prepare(trainer)
    update = weight_update(trainer)
    return torch.cat(
        [update, update.new_tensor([trainer.state.log_history[-1]["train_loss"]])]
    ), trainer


def averaged(trainer):
    trainer.model_accepts_loss_kwargs = False


def assert_is_one_large_batch(folder, build, cls=leantrainer.Trainer, prepare=id, **options):
    expected = run(folder, transformers.Trainer, 1, build, averaged, **options)[0]
    found, trainer = run(folder, cls, 2, build, prepare, **options)
    assert_near(found[:-1], expected[:-1])
    assert_near(found[-1], expected[-1])
    return trainer


def said(caplog):
    return [message for message in caplog.messages if "num_items_in_batch" in message]


@pytest.mark.parametrize("name", ["single", "multi", "regression", "image", "spans"])
def test_a_models_own_mean_is_averaged_and_that_is_said_once(tmp_path, caplog, name):
    whole = run(tmp_path, transformers.Trainer, 1, lambda: task(name))[0]
    stock, twin = run(tmp_path, transformers.Trainer, 2, lambda: task(name))
    trainer = assert_is_one_large_batch(tmp_path, lambda: task(name))
    assert len(said(caplog)) == int(
        stock[-1] > 1.5 * whole[-1] or not stock.allclose(whole, atol=1e-4)
    )
    assert trainer.model_accepts_loss_kwargs == twin.model_accepts_loss_kwargs


def subclassed(**methods):
    model, data = task("single")
    model.__class__ = type("Mine", (type(model),), methods)
    return model, data


def test_a_subclass_that_inherits_its_loss_is_averaged(tmp_path):
    methods = {"__init__": lambda self, config: None, "freeze": lambda self: None}
    assert_is_one_large_batch(tmp_path, lambda: subclassed(**methods))


def test_a_subclass_that_replaces_a_method_keeps_stocks_numbers(tmp_path):
    def build():
        return subclassed(__call__=lambda self, **batch: torch.nn.Module.__call__(self, **batch))

    expected = run(tmp_path, transformers.Trainer, 2, build)[0]
    assert_near(run(tmp_path, leantrainer.Trainer, 2, build)[0], expected)


def test_a_loss_that_uses_the_count_is_left_alone(tmp_path, caplog):
    expected = run(tmp_path, transformers.Trainer, 2, lambda: task("causal"))[0]
    assert_near(run(tmp_path, leantrainer.Trainer, 2, lambda: task("causal"))[0], expected)
    assert not said(caplog)


def test_label_smoothing(tmp_path):
    assert_is_one_large_batch(tmp_path, lambda: task("single"), label_smoothing_factor=0.1)


def test_a_short_last_window_is_averaged_over_its_own_batches(tmp_path):
    options = {"rows": 6, "max_steps": 3}  # windows of 3, 1 and 3 batches
    expected = run(tmp_path, transformers.Trainer, 3, lambda: task("single"), averaged, **options)
    found = run(tmp_path, leantrainer.Trainer, 3, lambda: task("single"), **options)
    assert_near(found[0], expected[0])


def test_lora_and_a_step_of_the_users_around_stocks(tmp_path):
    peft = pytest.importorskip("peft")

    def build():
        model, data = task("single")
        return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")), data

    class Counting(leantrainer.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert num_items_in_batch is None or num_items_in_batch == ROWS
            return super().training_step(model, inputs, num_items_in_batch)

    assert_is_one_large_batch(tmp_path, build, Counting)


def test_a_step_that_calls_backward_itself_is_not_said_to_be_averaged(tmp_path, caplog):
    class Own(leantrainer.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch).mean()
            self.accelerator.backward(loss)
            return loss.detach()

    trainer = run(tmp_path, Own, 2, lambda: task("single"))[1]
    assert len(said(caplog)) == int(trainer.model_accepts_loss_kwargs)
    assert all("must divide" in note and "averages" not in note for note in said(caplog))


@pytest.mark.parametrize(
    "squeeze",
    [lambda t: limit_rows(t.model, 1), *(lambda t, n=n: fail_times(t.model, n) for n in (3, 4))],
    ids=["micro-batches", "checkpointing", "offloading"],
)
def test_a_first_batch_that_is_recovered(tmp_path, squeeze):
    trainer = assert_is_one_large_batch(tmp_path, lambda: padded_task("single"), prepare=squeeze)
    assert trainer.lean_report().recoveries


@pytest.mark.large
def test_a_compiled_model(tmp_path):
    def compiled(trainer):
        trainer.model.compile(backend="aot_eager")

    torch.compiler.reset()
    assert_is_one_large_batch(tmp_path, lambda: task("single"), prepare=compiled)


@pytest.mark.two_gpus
def test_data_parallel(tmp_path, caplog):
    expected = run(tmp_path, transformers.Trainer, 2, lambda: task("causal"))[0]
    assert_near(run(tmp_path, leantrainer.Trainer, 2, lambda: task("causal"))[0], expected)
    assert not said(caplog)
    assert_is_one_large_batch(tmp_path, lambda: padded_task("single"))


@pytest.mark.cpu_only("the virtual GPU has no CTC loss")
def test_a_loss_that_sums_its_examples_is_still_summed(tmp_path):
    def build():
        torch.manual_seed(0)
        still = dict.fromkeys(("hidden", "attention", "activation", "final"), 0.0)
        config = transformers.Wav2Vec2Config(
            **BERT | {f"{name}_dropout": 0.0 for name in still},
            conv_dim=(8,), conv_stride=(4,), conv_kernel=(4,), num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2, layerdrop=0.0, apply_spec_augment=False,
        )  # fmt: skip
        data = [
            {"input_values": torch.randn(40), "labels": torch.randint(1, 9, (3,))}
            for _ in range(ROWS)
        ]
        return transformers.Wav2Vec2ForCTC(config), data

    expected = run(tmp_path, transformers.Trainer, 2, build, learning_rate=1e-3)[0]
    assert_near(run(tmp_path, leantrainer.Trainer, 2, build, learning_rate=1e-3)[0], expected)


def mean_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels)


def shared_loss(outputs, labels, num_items_in_batch):
    return mean_loss(outputs, labels, None) * (len(labels) / num_items_in_batch)


@pytest.mark.parametrize(("loss", "warnings"), [(mean_loss, 1), (shared_loss, 0)])
def test_a_loss_of_the_users_keeps_stocks_numbers(tmp_path, caplog, loss, warnings):
    expected = run(tmp_path, transformers.Trainer, 2, lambda: task("single"), loss=loss)[0]
    assert_near(
        run(tmp_path, leantrainer.Trainer, 2, lambda: task("single"), loss=loss)[0], expected
    )
    assert len(said(caplog)) == warnings


def test_a_model_of_the_users_keeps_stocks_numbers(tmp_path, caplog):
    class Halved(transformers.BertForSequenceClassification):
        def forward(self, input_ids, labels, **kwargs):
            return {"loss": super().forward(input_ids, labels=labels).loss / 2}

    def build():
        model, data = task("single")
        return Halved(model.config), data

    expected = run(tmp_path, transformers.Trainer, 2, build)[0]
    assert_near(run(tmp_path, leantrainer.Trainer, 2, build)[0], expected)
    [warning] = said(caplog)
    assert "model_accepts_loss_kwargs = False" in warning
