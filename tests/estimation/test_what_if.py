"""The estimate for runs other than a plain full fine-tune on text."""

import json
import os
import random

import numpy as np
import peft
import pytest
import torch
import transformers

from leantrainer import LeanConfig, estimate
from leantrainer.cli import main
from leantrainer.estimation import dataless, search, side
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.failed_steps import count_failure
from leantrainer.estimation.quantized import Quantization
from leantrainer.estimation.targets import find_target
from leantrainer.schedule.plan import Schedule
from small_configs import ctc, llama, llava, qwen2_vl, whisper

MIB = 2**20


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    monkeypatch.setattr(search, "_MOST", 4)


def bytes_of(weights):
    return sum(weight.nbytes for weight in weights)


@pytest.mark.parametrize("precision", ["fp16", "pure-bf16"])
def test_lora_rank_is_counted_as_pefts_adapters_are(precision):
    dtype = torch.bfloat16 if precision == "pure-bf16" else torch.float32
    model = transformers.LlamaForCausalLM(llama()).to(dtype)
    asked = estimate(model, 4, 64, "1GiB", precision=precision, lora_rank=4).lean.usage
    assert all(weight.requires_grad for weight in model.parameters())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    loaded = estimate(model, 4, 64, "1GiB", precision="fp16" if precision == "fp16" else None)
    assert asked == pytest.approx(loaded.lean.usage, rel=0.01)
    with pytest.raises(ValueError, match="adapters already"):
        estimate(model, lora_rank=4)


def test_lora_trains_a_new_head_whole():
    usage = estimate(llama(), 2, 8, task="sequence-classification", lora_rank=1).lean.usage
    adapters = 2 * (4 * (64 + 64) + 3 * (64 + 256))
    assert usage.gradients == 4 * (adapters + 2 * 64)


@pytest.mark.parametrize(
    ("settings", "bytes_a_weight"),
    [
        ({"load_in_4bit": True}, 1 / 2 + 4 / 64),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 1 / 2 + 1 / 64),
        ({"load_in_8bit": True}, 1 + 4 * (5 * 64 + 2 * 256) / (4 * 64 * 64 + 3 * 64 * 256)),
    ],
)
def test_a_quantized_config_is_counted(settings, bytes_a_weight):
    plain, packed = (
        estimate(config, 2, 8, lora_rank=4).lean.usage.weights
        for config in (llama(), llama(quantization_config=settings))
    )
    linear = 2 * (4 * 64 * 64 + 3 * 64 * 256)  # the head and the embedding stay as they are
    assert plain - packed == pytest.approx(linear * (4 - bytes_a_weight), rel=1e-3)


class Params4bit(torch.nn.Parameter):
    """What we read of bitsandbytes' class of this name."""

    compress_statistics = False


def test_a_loaded_quantized_model_is_counted_as_its_config_is():
    model = transformers.LlamaForCausalLM(llama())
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8)
            layer.weight, layer.compute_dtype = Params4bit(packed, requires_grad=False), None
    expected = estimate(llama(), 2, 64, lora_rank=4, quantization="4bit")
    assert estimate(model, 2, 64, lora_rank=4).to_dict() == expected.to_dict()
    with pytest.raises(ValueError, match="quantized already"):
        estimate(model, lora_rank=4, quantization="8bit")


def test_checkpointing_is_counted_as_the_models_own_is():
    model = transformers.LlamaForCausalLM(llama(num_hidden_layers=6))
    plain, asked = (estimate(model, 4, 128, checkpointing=on) for on in (False, True))
    model.gradient_checkpointing_enable()
    assert asked.stock.usage == estimate(model, 4, 128).stock.usage
    assert asked.stock.usage.activations < plain.stock.usage.activations / 2


def test_accumulation_keeps_the_gradients_beside_the_activations():
    one, four = (estimate(llama(), 4, 512, accumulation=count).stock.usage for count in (1, 4))
    assert four.peak - one.peak == pytest.approx(one.gradients, rel=0.5)


@pytest.mark.parametrize(
    ("config", "model_class", "row"),
    [
        (whisper, "WhisperForConditionalGeneration", "32 tokens and 4 s of audio"),
        (ctc, "Wav2Vec2ForCTC", "0.64 s of audio"),
        (llava, "LlavaForConditionalGeneration", "32 tokens and an image of 64 x 64 (64 more"),
        (qwen2_vl, "Qwen2VLForConditionalGeneration", "an image of 448 x 448 (256 more tokens)"),
    ],
)
def test_every_tower_of_a_model_is_counted(config, model_class, row):
    weights = list(getattr(transformers, model_class)(config()).parameters())
    streams = np.random.get_state()[1].copy(), random.getstate()
    needs = estimate(config(), 2, 32)
    assert needs.model == model_class and row in needs.row
    assert needs.stock.usage.weights == pytest.approx(bytes_of(weights), rel=0.01)
    trained = bytes_of(weight for weight in weights if weight.requires_grad)
    assert needs.stock.usage.gradients == pytest.approx(trained, rel=0.01)
    assert (np.random.get_state()[1] == streams[0]).all() and random.getstate() == streams[1]


def test_a_loss_that_cannot_be_split_is_planned_inside_the_model():
    whole = estimate(ctc(), 4, 64).lean_bytes
    needs = estimate(ctc(), 4, 64, whole * 3 // 4, lean=LeanConfig(offload_state=False))
    assert needs.lean.fits and not needs.stock.fits
    assert needs.lean.schedule.rows == 4 and needs.lean.schedule.recomputed


def test_weights_that_the_batch_does_not_reach_are_named():
    model = transformers.LlamaForCausalLM(llama())
    model.tower = torch.nn.Linear(512, 512, bias=False)
    assert "does not reach 1.0 MiB" in estimate(model, 2, 8).notes[0]


def wide():
    """50 MiB of weights, and none of them large."""
    return llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=3, vocab_size=512)


def test_state_that_does_not_fit_goes_to_ram_and_then_to_disk():
    needs = estimate(wide(), 2, 16, "128MiB", host_memory="64MiB")
    stock, ours = needs.stock, needs.lean
    assert not stock.fits and ours.fits and ours.gpu_bytes <= 128 * MIB < stock.gpu_bytes
    assert ours.paging.ram == 48 * MIB < ours.ram_bytes <= 64 * MIB
    placed = ours.paging.device + ours.paging.ram + ours.disk_bytes
    assert placed == pytest.approx(3 * stock.usage.gradients, rel=1e-3) and ours.disk_bytes
    assert "48.0 MiB to RAM and" in needs.plan and "to disk" in needs.plan
    assert json.loads(json.dumps(needs.to_dict()))["lean"]["disk_bytes"] == ours.disk_bytes
    assert estimate(wide(), 2, 16, "128MiB", host_memory="1GiB").lean.disk_bytes == 0
    roomy = estimate(wide(), 2, 16, "1GiB").lean
    assert (roomy.paging, roomy.ram_bytes, roomy.disk_bytes) == (None, 0, 0)
    within = LeanConfig(memory_limit="128MiB")
    limited = estimate(wide(), 2, 16, "1GiB", lean=within, host_memory="64MiB").lean
    assert limited.gpu_bytes == ours.gpu_bytes


def test_paging_beyond_the_default_disk_needs_a_spill_dir(monkeypatch, tmp_path):
    monkeypatch.setattr(side, "DEFAULT_DISK_BYTES", MIB)
    needs = estimate(wide(), 2, 16, "128MiB", host_memory="64MiB")
    assert not needs.lean.fits and needs.remedies[0].startswith("LeanConfig(spill_dir=")
    assert not any(remedy.startswith(("seq_len", "batch_size")) for remedy in needs.remedies)
    named = LeanConfig(spill_dir=tmp_path)
    assert estimate(wide(), 2, 16, "128MiB", host_memory="64MiB", lean=named).lean.fits


def test_the_remedy_for_too_much_state_is_to_page_it():
    needs = estimate(wide(), 2, 16, "128MiB", lean=LeanConfig(offload_state=False))
    assert needs.plan is None and needs.remedies[0].startswith("LeanConfig(offload_state=True)")
    assert needs.remedies[-1].startswith("lora_rank=16, in") and needs.remedies[-1] in str(needs)


def test_the_remedy_for_too_many_weights_is_offered_only_with_a_tenth_spare():
    assert estimate(wide(), 2, 16, "27MiB").remedies[-1].startswith("lora_rank=16 with quantiz")
    at_the_edge = estimate(wide(), 2, 16, "24MiB", lora_rank=16, quantization="4bit")
    assert at_the_edge.lean.fits and at_the_edge.lean.gpu_bytes > 0.9 * 24 * MIB
    assert "leantrainer fits with less than a tenth" in at_the_edge.notes[-1]
    assert "lora_rank" not in str(estimate(wide(), 2, 16, "24MiB"))


@pytest.mark.parametrize("given", [{"lora_rank": 8}, {"lora_rank": 8, "precision": "pure-bf16"}])
def test_a_remedy_repeats_nothing_that_was_given(given):
    needs = estimate(wide(), 2, 16, "24MiB", lean=LeanConfig(recover=False), **given)  # or streamed
    assert needs.remedies[-1].startswith("quantization='4bit',")


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float32, "bf16"), (torch.bfloat16, None)])
def test_bf16_on_a_t4_is_told_of_fp16(dtype, precision):
    model = transformers.LlamaForCausalLM(llama()).to(dtype)
    lean = LeanConfig(memory_limit="32MiB", recover=False)  # or its attention would be cut
    needs = estimate(model, 1, 1024, "t4", precision=precision, lean=lean)
    assert "Set fp16=True" in needs.notes[0]
    assert any(text.startswith("precision='fp16'") for text in needs.remedies)


def test_the_remedy_for_long_rows_is_the_longest_that_leaves_a_tenth_spare(monkeypatch):
    monkeypatch.setattr(search, "_MOST", 32)
    [remedy] = [text for text in estimate(llama(), 1, 8192, "8MiB").remedies if "seq_len" in text]
    length = int(remedy.strip("seq_ln=."))
    advised, longer = (estimate(llama(), 1, n, "7.2MiB").lean for n in (length, length + 32))
    assert advised.fits and not advised.offloaded_bytes
    assert longer.offloaded_bytes or not longer.fits


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"lora_rank": 0}, ValueError, "lora_rank"),
        ({"quantization": "4bit"}, ValueError, "give lora_rank too"),
        ({"quantization": "3bit", "lora_rank": 8}, ValueError, "'4bit', '8bit'"),
        ({"quantization": {"quant_method": "gptq"}, "lora_rank": 8}, ValueError, "has gptq"),
        ({"quantization": {}, "lora_rank": 8}, ValueError, "neither load_in_4bit"),
        (
            {"quantization": {"load_in_4bit": True, "bnb_4bit_compute_dtype": "nf4"}},
            ValueError,
            "must be a dtype",
        ),
        ({"checkpointing": "no"}, TypeError, "checkpointing"),
        ({"accumulation": 0}, ValueError, "accumulation"),
        ({"host_memory": "12"}, ValueError, "host_memory='12' is only 12 bytes"),
    ],
)
def test_bad_input_is_named(options, error, words):
    with pytest.raises(error, match=words):
        estimate(llama(), **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_takes_a_config_from_a_windows_editor(tmp_path, capsys, encoding):
    text = llama().to_json_string()
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    flags = "--lora-rank 2 --quantization 8bit --checkpointing --accumulation 3 --host-memory 2GiB"
    assert main(["estimate", str(tmp_path), "--batch-size", "2", *flags.split()]) == 0
    options = {"lora_rank": 2, "quantization": "8bit", "checkpointing": True, "accumulation": 3}
    assert capsys.readouterr().out == f"{estimate(llama(), 2, host_memory='2GiB', **options)}\n"


def test_an_eight_bit_optimizer_keeps_embeddings_and_small_weights_in_fp32():
    config = llama(vocab_size=4096, tie_word_embeddings=True)
    linear, wide = 2 * (4 * 64 * 64 + 3 * 64 * 256), 4096 * 64 + 5 * 64
    state = estimate(config, 2, 8, optimizer="adamw_8bit").stock.usage.optimizer
    assert state == 2 * (linear + 4 * linear // 256 + 4 * wide)


@pytest.fixture
def pages_read(monkeypatch):
    """Gives the real memory that the tensors without data have taken."""
    files, create = [], os.memfd_create

    def noting(name):
        files.append(create(name))
        return os.dup(files[-1])

    monkeypatch.setattr(os, "memfd_create", noting)
    yield lambda: sum(512 * os.fstat(file).st_blocks for file in files)
    for file in files:
        os.close(file)


def test_the_ids_of_a_huge_batch_are_not_read(pages_read):
    assert estimate(llama(), 2**18, 16).lean.recovery
    assert pages_read() < 4 * MIB


@pytest.mark.parametrize("precision", ["fp32", "pure-fp16"])
def test_a_mixture_of_experts_is_counted_without_computing(pages_read, precision):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(vocab_size=256, **sizes)
    usage = estimate(config, 2, 16, precision=precision).stock.usage
    assert usage.gradients == pytest.approx(usage.weights, rel=0.01)
    assert pages_read() < 4 * MIB


def test_a_count_never_reads_more_than_the_machine_holds(monkeypatch):
    monkeypatch.setattr(dataless, "available_memory", lambda: 256 * MIB)
    with dataless.DatalessTensors(), pytest.raises(ValueError, match=r"nonzero.* 128.0 MiB of"):
        torch.empty(32 * MIB).nonzero()


@pytest.mark.parametrize(
    ("settings", "remedy"), [({"fuse_head": False}, "fuse_head=True"), ({}, "scratch='16MiB'")]
)
def test_the_remedy_for_large_logits_is_a_setting(settings, remedy):
    lean = LeanConfig(offload_state=False, **settings)
    room = "256MiB" if settings else "128MiB"
    needs = estimate(llama(vocab_size=2**15), 1, 1024, room, lean=lean)
    assert any(text.startswith(f"LeanConfig({remedy})") for text in needs.remedies)


def test_a_saved_dtype_that_is_not_counted_is_named():
    config = llama(dtype="bfloat16")
    assert "give precision='pure-bf16'" in estimate(config, 2, 8).notes[0]
    assert not estimate(config, 2, 8, "l4", precision="pure-bf16").notes


@pytest.mark.parametrize("dtype", [torch.float16, "float16", "torch.float16"], ids=repr)
def test_a_compute_dtype_in_any_spelling(dtype):
    settings = {"load_in_4bit": True, "bnb_4bit_compute_dtype": dtype}
    assert Quantization.named(settings).compute_dtype == torch.float16


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100-PCIE-40GB", "a100"),
        ("Tesla P100-PCIE-16GB", "p100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("4090", "rtx4090"),
    ],
)
def test_a_gpu_as_nvidia_smi_names_it(written, name):
    assert find_target(written).name == name


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("adapters", "base model, 'some/llama', with a LoRA rank of 4"),
        ("run", "has no config.json, but .*checkpoint-5' has one"),
        ("missing", "no such file or folder"),
    ],
)
def test_a_folder_that_is_not_a_models_is_explained(tmp_path, given, words):
    adapters = peft.LoraConfig(r=4, base_model_name_or_path="some/llama")
    adapters.save_pretrained(tmp_path / "adapters")
    llama().save_pretrained(tmp_path / "run" / "checkpoint-5")
    with pytest.raises(ValueError, match=words):
        estimate(tmp_path / given)


def test_a_joined_encoder_and_decoder_need_no_token_ids():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(image_size=32, intermediate_size=16, **sizes),
        transformers.BertConfig(vocab_size=64, intermediate_size=16, **sizes),
    )
    assert "an image of 32 x 32" in estimate(config, 2, 8).row


def test_the_length_advised_after_a_failure_leaves_room_for_fragments(monkeypatch):
    monkeypatch.setattr(search, "_MOST", 512)
    run = DryRun(transformers.LlamaForCausalLM(llama()), Setup(LeanConfig(), 75))

    def batch(length):
        return dict.fromkeys(("input_ids", "labels"), torch.ones(8, length, dtype=torch.int64))

    room = run.train(batch(512)).peak // 2
    length = count_failure(run, batch(512), Schedule(8), room, None)[-1]
    assert 0.7 * room < run.train(batch(length), accumulates=True).peak < 0.8 * room


def test_an_8_bit_optimizer_is_paged_too():
    full, small = (
        estimate(wide(), 2, 16, "112MiB", optimizer=name).lean.paging
        for name in ("adamw", "adamw_8bit")
    )
    assert small.is_paged and sum(small.gradients) == sum(full.gradients)
    assert sum(small.state) < sum(full.state) / 3
