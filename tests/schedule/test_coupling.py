"""Only what is known to treat rows separately is cut, and all that is listed as such does so."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import leantrainer
from experiments import PADDED, arguments, assert_near, padded_task, task
from leantrainer.schedule.coupling import PEFT_TUNERS, why_padding_counts, why_rows_are_coupled
from scarcity import PATCHES, fail_at_operation, fail_times, limit_rows, plans_of, train_both

peft = pytest.importorskip("peft")


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


pytestmark = pytest.mark.usefixtures("packed_at_any_size")
each_loss = pytest.mark.parametrize("cls", [transformers.Trainer, OwnLoss])


def changed(change, name="causal", **options):
    def build():
        model, data = padded_task(name, **options)
        return change(model) or model, data

    return build


def feed_forward(model):
    return model.model.layers[0].mlp.up_proj


def activated_lora(model):
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], alora_invocation_tokens=[3, 4], task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("rows", [1, 4])
def test_an_adapter_that_is_still_zero_keeps_its_offsets(tmp_path, rows):
    def build():
        model, data = padded_task("causal")
        for index, example in enumerate(data):
            example["input_ids"][index % 2 :][:2] = torch.tensor([3, 4])
        return activated_lora(model), data

    trainer = train_both(tmp_path, build, id, per_device_train_batch_size=rows, max_steps=4)
    assert trainer.lean_report().skipped["padding"] == 0


def test_neftune_noise_is_stocks_without_the_padding(tmp_path):
    trainer = train_both(tmp_path, lambda: padded_task("causal"), id, neftune_noise_alpha=5)
    assert trainer.lean_report().skipped["padding"] == 3


@each_loss
@pytest.mark.parametrize("room", [4, 1])
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_spectral_norm_moves_once_for_a_batch(tmp_path, cls, room, norm):
    def build():
        model, data = padded_task("causal")
        norm(feed_forward(model))
        return model, data

    trainer = train_both(tmp_path, build, lambda model: limit_rows(model, room), cls)
    assert any("micro-batches of 1" in plan for plan in plans_of(trainer)) == (room == 1)


def test_a_spectral_norm_moves_once_when_skipped_padding_is_read(tmp_path):
    def build():
        model, data = padded_task("causal", label=0)
        nn.utils.spectral_norm(feed_forward(model))
        return model, data

    train_both(tmp_path, build, id)


def fake_quantized(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj, torch.ao.quantization.FakeQuantize())


def with_running_statistics(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj, nn.InstanceNorm1d(PADDED, track_running_stats=True))


def with_largest_norm(model):
    model.get_input_embeddings().max_norm = 0.4


@pytest.mark.cpu_only("the virtual GPU has no fake quantization")
@each_loss
@pytest.mark.parametrize("change", [fake_quantized, with_running_statistics, with_largest_norm])
def test_a_statistic_of_the_batch_keeps_it_whole(tmp_path, cls, change):
    build = changed(change, "tied")
    trainer = train_both(tmp_path, build, lambda model: fail_times(model, 1), cls)
    assert plans_of(trainer) == ["the whole batch with checkpointing"]
    assert trainer.lean_report().skipped["padding"] == 0


def with_counted_tokens(model):
    model.get_input_embeddings().scale_grad_by_freq = True


def behind_a_zero(layer, model):
    """A probe sees nothing of a layer whose output is multiplied by zero at first."""
    mlp = model.model.layers[0].mlp
    width = mlp.up_proj.out_features
    gate = nn.Linear(width, width)
    nn.init.zeros_(gate.weight)
    mlp.up_proj = nn.Sequential(mlp.up_proj, layer(width), gate)


def attention(width, **options):
    return nn.TransformerEncoderLayer(width, 1, 8, dropout=0.0, **options)


@pytest.mark.cpu_only("the virtual GPU cannot scale an embedding's gradient")
@pytest.mark.parametrize(
    "change",
    [
        with_counted_tokens,
        functools.partial(behind_a_zero, lambda _: nn.Softmax(0)),
        functools.partial(behind_a_zero, attention),
    ],
    ids=["scale_grad_by_freq", "softmax", "attention"],
)
def test_a_layer_of_torchs_that_works_across_rows_keeps_them_whole(tmp_path, change):
    trainer = train_both(tmp_path, changed(change), lambda model: fail_times(model, 1))
    assert plans_of(trainer) == ["the whole batch with checkpointing"]
    assert trainer.lean_report().skipped["padding"] == 0


@pytest.mark.parametrize(
    "layer",
    [
        lambda _: nn.Softmax(1),
        lambda _: nn.LocalResponseNorm(3),
        functools.partial(attention, batch_first=True),
    ],
    ids=["softmax", "norm", "attention"],
)
def test_a_layer_of_torchs_that_works_across_positions_keeps_the_padding(layer):
    model = changed(functools.partial(behind_a_zero, layer))()[0]
    assert why_rows_are_coupled(model) is None
    assert "mixes tokens" in why_padding_counts(model)


def test_a_buffer_that_follows_the_data_is_not_moved_by_micro_batches(tmp_path):
    def build():
        config = transformers.IBertConfig(
            vocab_size=211, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
            intermediate_size=24, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
            num_labels=3, quant_mode=False,
        )  # fmt: skip
        data = task("single")[1]
        return transformers.IBertForSequenceClassification(config), data

    lean = leantrainer.LeanConfig(trim_padding=False)  # or a probe would take the failure
    trainer = train_both(tmp_path, build, lambda _: fail_at_operation(40), lean=lean)
    assert plans_of(trainer) == ["the whole batch"]


def test_predictions_of_a_tied_embedding_with_a_largest_norm(tmp_path):
    found = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = changed(with_largest_norm, "tied")()
        found.append(torch.as_tensor(cls(model, arguments(tmp_path)).predict(data).predictions))
    assert_near(found[1], found[0])


def test_eight_bit_layers_are_not_cut():
    layers = pytest.importorskip("bitsandbytes.nn")
    model = task("causal")[0]
    model.model.layers[0].mlp.up_proj = layers.Linear8bitLt(16, 24, threshold=6.0)
    assert "outliers" in why_rows_are_coupled(model)


def test_a_tuner_that_is_not_listed_is_not_cut():
    config = peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM")
    assert "not known" in why_rows_are_coupled(peft.get_peft_model(task("causal")[0], config))


PROMPTS = {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}
LAYERS = {"target_modules": ["up_proj"]}
TUNERS = {
    "adalora": ("AdaLora", LAYERS | {"total_step": 9}),
    "boft": ("BOFT", LAYERS),
    "c3a": ("C3A", LAYERS | {"block_size": 4}),
    "delora": ("Delora", LAYERS),
    "fourierft": ("FourierFT", LAYERS | {"n_frequency": 20, "scaling": 10.0}),
    "hra": ("HRA", LAYERS),
    "ia3": ("IA3", LAYERS | {"feedforward_modules": ["up_proj"]}),
    "ln_tuning": ("LNTuning", {}),
    "loha": ("LoHa", LAYERS),
    "lokr": ("LoKr", LAYERS),
    "lora": ("Lora", LAYERS | {"use_dora": True, "modules_to_save": ["lm_head"]}),
    "miss": ("Miss", LAYERS | {"r": 4}),
    "oft": ("OFT", LAYERS | {"r": 0, "oft_block_size": 4}),
    "p_tuning": ("PromptEncoder", PROMPTS | {"encoder_hidden_size": 8}),
    "prefix_tuning": ("PrefixTuning", PROMPTS),
    "prompt_tuning": ("PromptTuning", PROMPTS),
    "randlora": ("RandLora", LAYERS | {"r": 4}),
    "road": ("Road", LAYERS | {"group_size": 4}),
    "shira": ("Shira", LAYERS | {"r": 2}),
    "trainable_tokens": ("TrainableTokens", {"token_indices": list(range(100))}),
    "vblora": ("VBLoRA", LAYERS | {"vector_length": 4, "num_vectors": 8}),
    "vera": ("Vera", LAYERS | {"r": 4}),
}


@pytest.mark.cpu_only("it is a check of PEFT's arithmetic")
@pytest.mark.parametrize("tuner", PEFT_TUNERS)
def test_each_listed_tuner_sums_over_rows_without_their_padding(tuner):
    name, settings = TUNERS[tuner]
    model, data = padded_task("causal")
    model = peft.get_peft_model(model, getattr(peft, f"{name}Config")(**settings)).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += 0.1 * torch.randn_like(weight)
    assert why_padding_counts(model) is None

    def gradient(rows, length):
        batch = transformers.default_data_collator(rows)
        ids, mask = batch["input_ids"][:, :length], batch["attention_mask"][:, :length]
        logits = model(input_ids=ids, attention_mask=mask).logits[:, -length:]
        loss = logits[mask.bool()].square().sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])

    apart = sum(gradient([row], int(row["attention_mask"].sum())) for row in data[:4])
    assert_near(apart, gradient(data[:4], PADDED))


def test_micro_batches_keep_the_rotary_positions_of_the_longest_row(tmp_path):
    def build():
        rope = {"rope_type": "dynamic", "factor": 8.0}
        model, data = task("causal", max_position_embeddings=4, rope_scaling=rope)
        for index, example in enumerate(data):
            example["position_ids"] = torch.arange(9) * (1 + index % 4)
            example["attention_mask"] = torch.ones(9, dtype=torch.long)
        return model, data

    trainer = train_both(tmp_path, build, lambda model: fail_times(model, 1), max_steps=1)
    assert not any("micro-batches" in plan for plan in plans_of(trainer))


def patch_attention(act):
    attend = F.scaled_dot_product_attention
    PATCHES.enter_context(pytest.MonkeyPatch.context()).setattr(
        F, "scaled_dot_product_attention", functools.partial(act, attend)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_from_the_padding_that_is_weaker_than_rounding_is_seen(tmp_path, dtype):
    def leak(attend, query, key, value, **options):
        return attend(query, key, value, **options) + 0.01 * value[:, :, -1:]

    patch_attention(leak)
    model, data = padded_task("single")
    trainer = leantrainer.Trainer(model.to(dtype), arguments(tmp_path), train_dataset=data)
    trainer.train()
    assert trainer.lean_report().skipped["padding"] == 0


@pytest.mark.cpu_only("a T4 has no bf16 autocast")
def test_attention_that_needs_autocast_is_probed_under_it(tmp_path):
    def in_16_bits(attend, query, *args, **options):
        assert torch.is_autocast_enabled("cpu"), "this kernel takes only fp16 and bf16"
        return attend(query, *args, **options)

    patch_attention(in_16_bits)
    model, data = padded_task("single")
    args = arguments(tmp_path, bf16=True, use_cpu=True)
    trainer = leantrainer.make_lean(OwnLoss)(model, args, train_dataset=data)
    limit_rows(model, 2)
    trainer.train()
    assert set(plans_of(trainer)) == {"micro-batches of 2 inside the layers"}
    assert trainer.lean_report().skipped["padding"] == 2


def test_a_probe_that_raises_says_so_and_blames_nothing(tmp_path):
    def padded_only(attend, query, *args, **options):
        assert query.shape[2] == PADDED, "an odd kernel"
        return attend(query, *args, **options)

    patch_attention(padded_only)
    report = str(train_both(tmp_path, lambda: padded_task("single"), id).lean_report())
    assert "an odd kernel" in report and "depends" not in report


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older torch")
def test_a_backbone_is_split_with_tf32_on(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")  # as tf32=True does
    trainer = train_both(tmp_path, lambda: task("causal"), lambda m: limit_rows(m, 2), OwnLoss)
    assert plans_of(trainer) == ["micro-batches of 2 inside the layers"]
