import copy
import json
import logging

import peft
import pytest
import torch
import transformers

from child_process import run_in_child
from experiments import BERT, TASKS, flat_weights, task
from leantrainer import LeanConfig, estimate
from leantrainer.cli import main
from leantrainer.compat import pytorch
from leantrainer.estimation import search
from process_memory import memory_cap
from real_peaks import counted_and_real

MIB = 2**20
WIDE = BERT | {"hidden_size": 64, "intermediate_size": 256, "max_position_embeddings": 2048}


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    """Thousands of these models' rows fit a card, and finding how many takes most of the time."""
    monkeypatch.setattr(search, "_MOST", 32)


def classifier(**options):
    names = ["BertForSequenceClassification"]
    return transformers.BertConfig(**WIDE | options, architectures=names)


def decoder(**options):
    sizes = WIDE | {"vocab_size": 32000, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.Qwen2Config(**sizes | options)


def compare_with_real_peaks():
    for name, eval_rows in (("encoder", 0), ("decoder", 0), ("seq2seq", 0), ("decoder", 16)):
        for counted, real in counted_and_real(name, True, eval_rows):
            assert counted == pytest.approx(real, rel=0.15), name


@pytest.mark.large
@pytest.mark.cpu_only("it is about the host's memory")
def test_counts_are_within_15_percent_of_real_peaks():
    run_in_child(compare_with_real_peaks)


def count_seven_billion_weights():
    estimate(decoder(), 2, 8)
    with memory_cap(256 * MIB):
        result = estimate(transformers.LlamaConfig(num_hidden_layers=32), 1, 4096)
    assert result.stock.usage.weights == pytest.approx(4 * 6.738e9, rel=1e-3)
    assert not result.lean.fits and result.lean.largest_batch == 0


@pytest.mark.large
@pytest.mark.cpu_only("it is about the host's memory")
def test_no_weights_are_allocated():
    run_in_child(count_seven_billion_weights)


@pytest.mark.parametrize("name", sorted(TASKS))
def test_a_model_is_counted_and_left_as_it_was(name):
    model, _ = task(name)
    model.eval().register_forward_hook(lambda *_: pytest.fail("the user's hook ran"))
    weights, config, state = flat_weights(model), copy.deepcopy(model.config), torch.get_rng_state()
    result = estimate(model, 4, 16, "64MiB", eval_rows=8)
    assert result.stock.usage.gradients == sum(weight.nbytes for weight in model.parameters())
    assert result.stock_bytes > 3 * result.stock.usage.gradients
    assert torch.equal(flat_weights(model), weights) and torch.equal(torch.get_rng_state(), state)
    assert model.config == config and not model.training
    assert all(weight.grad is None for weight in model.parameters())


def test_logits_and_predictions_are_what_a_language_model_saves():
    result = estimate(decoder(), 16, 512, eval_rows=64)
    logits = 16 * 512 * 32000 * 4
    assert result.stock.usage.logits == pytest.approx(3 * logits, rel=0.01)
    assert result.stock.usage.predictions == 2 * 4 * logits
    assert result.lean.usage.logits < 140 * MIB
    assert result.lean.usage.predictions == 32 * MIB
    tight = estimate(decoder(), 16, 512, lean=LeanConfig(scratch="8MiB"))
    assert tight.lean.usage.logits < 16 * MIB
    lazy = estimate(decoder(), 16, 512, eval_rows=64, lean=LeanConfig(predictions="lazy"))
    assert lazy.lean.ram_bytes == (64 * 512 + 32000) * decoder().hidden_size * 4


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("adamw", 2), ("paged_adamw_32bit", 2), ("rmsprop", 2), ("sgd", 0)]
)
def test_optimizers(optimizer, copies):
    usage = estimate(classifier(), 2, 8, "64MiB", optimizer=optimizer).stock.usage
    assert usage.optimizer == pytest.approx(copies * usage.gradients, rel=0.01)


def test_fp16_weights_are_widened_for_us_alone():
    result = estimate(classifier(), 2, 8, "64MiB", precision="pure-fp16")
    assert result.lean.usage.gradients == 2 * result.stock.usage.gradients


def test_frozen_weights_have_no_gradients_or_state():
    model = transformers.Qwen2ForCausalLM(decoder(vocab_size=300))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    usage = estimate(model, 2, 8, "64MiB").lean.usage
    assert usage.gradients == trained
    assert usage.optimizer == pytest.approx(2 * trained, rel=0.01)


def growth_with_length(config, side, device, **options):
    short, long = (estimate(config, 1, length, device, **options) for length in (1024, 2048))
    return getattr(long, side).usage.activations / getattr(short, side).usage.activations


def test_a_cards_attention_is_linear_where_the_cpus_is_not():
    config = classifier(attention_probs_dropout_prob=0.1)
    assert growth_with_length(config, "stock", "t4") < 2.1
    assert growth_with_length(config, "stock", "cpu") > 3.3


@pytest.mark.parametrize(
    ("side", "device", "is_linear"),
    [("stock", "t4", False), ("lean", "t4", True), ("stock", "l4", True)],
)
def test_grouped_queries_need_flash_or_our_repeat(monkeypatch, side, device, is_linear):
    monkeypatch.setattr(pytorch, "EFFICIENT_ATTENTION_GROUPS", False)
    growth = growth_with_length(decoder(vocab_size=300), side, device, precision="fp16")
    assert growth < 2.1 if is_linear else growth > 3.3


def test_a_cards_dropout_mask_is_a_byte_an_element():
    def cost(device):
        counts = [estimate(classifier(hidden_dropout_prob=p), 16, 512, device) for p in (0, 0.1)]
        return counts[1].stock.usage.activations - counts[0].stock.usage.activations

    assert 0 < cost("t4") <= cost("cpu") / 2


def test_the_largest_batch_leaves_a_tenth_spare_and_one_beyond_the_edge_is_split():
    advised = estimate(classifier(), 4, 512, "64MiB").stock.largest_batch
    safe, tight = (estimate(classifier(), rows, 512, "64MiB") for rows in (advised, advised + 1))
    assert safe.stock_bytes <= 0.9 * 64 * MIB < tight.stock_bytes and not safe.notes
    (note,) = tight.notes  # ours can turn to micro-batches
    assert tight.stock.fits and note.startswith("Stock fits with less than a tenth")
    largest = estimate(classifier(), 4, 512, 64 * MIB * 10 // 9).stock.largest_batch
    assert estimate(classifier(), largest, 512, "64MiB").stock.fits
    over = estimate(classifier(), largest + 1, 512, "64MiB")
    assert not over.stock.fits and over.lean.fits
    assert over.lean.recovery == f"micro-batches of {(largest + 2) // 2}"
    assert over.lean.recovery_bytes <= 64 * MIB < over.lean_bytes
    assert not estimate(
        classifier(), largest + 1, 512, "64MiB", lean=LeanConfig(recover=False)
    ).lean.fits


def test_one_long_row_is_checkpointed():
    result = estimate(classifier(num_hidden_layers=12), 1, 2048, "48MiB")
    assert result.lean.largest_batch == 0
    assert result.lean.recovery == "the whole batch with checkpointing"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"seq_len": 1.5}, TypeError, "seq_len"),
        ({"seq_len": 4096}, ValueError, "2048 positions"),
        ({"eval_rows": -1}, ValueError, "eval_rows"),
        ({"device": "t5"}, ValueError, "t4, p100"),
        ({"device": "16"}, ValueError, "add a unit"),
        ({"device": "16 parsecs"}, ValueError, "not a size"),
        ({"device": "cuda:99"}, ValueError, "no device"),
        ({"task": "seq2seq"}, ValueError, "no bert model for seq2seq"),
        ({"task": "poetry"}, ValueError, "causal-lm"),
        ({"precision": "int4"}, ValueError, "pure-bf16"),
        ({"optimizer": "newton"}, ValueError, "adafactor"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        estimate(classifier(), **options)


def test_too_many_positions_are_named_where_shapes_alone_would_pass():
    with pytest.raises(ValueError, match="32 positions"):
        estimate(transformers.GPT2Config(n_positions=32, n_layer=1), 1, 64)


def test_a_fallback_is_in_the_estimate_and_not_in_the_log(caplog):
    model = transformers.Qwen2ForCausalLM(decoder(vocab_size=300))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    with caplog.at_level(logging.INFO, "leantrainer"):
        assert "runs the stock way" in str(estimate(model, 2, 8, "64MiB"))
    assert not [record for record in caplog.records if record.name.startswith("leantrainer")]


def test_a_models_name_stays_text_in_html():
    model = type("<b>", (transformers.BertForSequenceClassification,), {})(classifier())
    page = estimate(model, 2, 8, "64MiB")._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_the_command_prints_a_table_or_json(tmp_path, capsys):
    classifier().save_pretrained(tmp_path)
    command = ["estimate", str(tmp_path), "--batch-size", "4", "--device", "Tesla T4"]
    expected = estimate(classifier(), 4)
    assert main(command) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["stock_bytes"] == found["stock"]["peak_bytes"] == expected.stock_bytes
    assert found["lean"]["largest_batch"] == expected.lean.largest_batch


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"model_type": "bert", "hidden_size": "wide"}'])
def test_the_command_names_a_bad_config(tmp_path, capsys, text):
    (tmp_path / "config.json").write_text(text)
    assert main(["estimate", str(tmp_path)]) == 2
    assert "config" in capsys.readouterr().err
