"""The fused parts of a layer give stock's numbers, and keep less for backward."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

from experiments import assert_near, carries_no_hooks
from gpus import PLACE
from layers.fused_steps import (
    assert_as_stock,
    batch_of,
    build,
    fused,
    gradients,
    own_loss,
    saved_bytes,
    with_lora,
)
from leantrainer.layers import recognition

KERNELS = {"RMSNorm", "gated activation", "rotary embedding"}
# In transformers 4 it is not the attention module that calls it.
MODERNBERTS_ROTARY = () if transformers.__version__.startswith("4.") else ("rotary embedding",)
FAMILIES = {
    "Llama": KERNELS,
    "Qwen2": KERNELS,
    "Qwen3": KERNELS,
    "Mistral": KERNELS,
    "Gemma2": KERNELS,
    "Phi3": KERNELS,
    "Phi": {"LayerNorm", "activation", "rotary embedding"},
    "ModernBert": {"LayerNorm", "gated activation", *MODERNBERTS_ROTARY},
    "Bert": {"LayerNorm", "activation"},
    "GPT2": {"LayerNorm", "activation"},
}
HALF = torch.float16 if PLACE.type == "cuda" else torch.bfloat16  # that attention has a kernel for
# (the weights' dtype, autocast's)
PRECISIONS = [
    (torch.bfloat16, None),
    (torch.float32, torch.bfloat16),
    (torch.float16, torch.float16),
]


def flat(found):
    return torch.cat([value.flatten() for name, value in found.items() if "." in name])


def first_layer(model):
    return next(part for part in model.modules() if hasattr(part, "mlp"))


def loras(model):
    return [part for part in model.modules() if hasattr(part, "lora_A")]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_and_equals_stock(family):
    model = build(family, "MaskedLM" if "Bert" in family else "CausalLM")
    assert assert_as_stock(model) == FAMILIES[family] | {"linear"}
    assert carries_no_hooks(model)


@pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS)
@pytest.mark.parametrize("case", ["Llama", "Gemma2", "LoRA"])
def test_16_bits_are_as_near_to_float64_as_stocks(case, dtype, autocast):
    model = build(case.replace("LoRA", "Qwen2")).to(dtype)
    model = with_lora(model) if case == "LoRA" else model
    exact = flat(gradients(copy.deepcopy(model).cpu().double(), on_host, None))
    stock = flat(gradients(copy.deepcopy(model), own_loss, autocast))
    with fused(model) as parts:
        ours = flat(gradients(model, own_loss, autocast))
    assert parts > KERNELS
    assert (ours - exact).norm() <= 1.15 * (stock - exact).norm()


def on_host(model, batch):
    return own_loss(model, {name: tensor.cpu() for name, tensor in batch.items()})


def saved_share(family, ratio, targets, dtype, autocast):
    # Without flash attention, a GPU would keep matrices of scores for grouped keys.
    shape = {"hidden_size": 64, "head_dim": 16, "num_key_value_heads": 4}
    model = build(family, intermediate_size=round(8 * ratio) * 8, **shape).to(dtype)
    model = with_lora(model, r=1, target_modules=targets) if targets else model
    stock = saved_bytes(model, autocast)
    with fused(model):
        share = saved_bytes(model, autocast) / stock
    print(f"{family}, {ratio}, {targets}, {dtype} under {autocast}: {share:.2f}")
    return share


STORAGE = [(torch.float32, None), (HALF, None), (torch.float32, HALF)]


@pytest.mark.parametrize(("dtype", "autocast"), STORAGE)
@pytest.mark.parametrize(("family", "ratio"), [("Llama", 3.5), ("Qwen2", 5.4), ("Qwen3", 3)])
def test_a_layer_saves_at_most_055_of_stocks_bytes(family, ratio, dtype, autocast):
    if (family, dtype, autocast) == ("Llama", *STORAGE[0]) and transformers.__version__ < "5":
        pytest.skip("its attention keeps a little more, which makes this 0.553")
    assert saved_share(family, ratio, None, dtype, autocast) <= 0.55


@pytest.mark.parametrize(("dtype", "autocast"), STORAGE)
def test_lora_gains_less_since_stock_keeps_less_for_frozen_weights(dtype, autocast):
    is_plain = (dtype, autocast) == (torch.float32, None)
    assert saved_share("Qwen2", 5.4, "all-linear", dtype, autocast) <= (0.58 if is_plain else 0.55)
    assert saved_share("Llama", 3.5, ["q_proj", "v_proj"], dtype, autocast) <= 0.8


def adversarial(model, batch):
    embeddings = model.get_input_embeddings()(batch.pop("input_ids")).requires_grad_()
    (step,) = torch.autograd.grad(model(inputs_embeds=embeddings, **batch).loss, embeddings)
    return model(inputs_embeds=embeddings + step, **batch).loss


@pytest.mark.parametrize("loss_of", [own_loss, adversarial])
@pytest.mark.parametrize("has_lora", [False, True])
def test_there_is_no_more_matrix_work(has_lora, loss_of):
    def work():
        def in_place(_, first, second, **options):
            return 2 * first[0] * first[1] * second[1]

        mapping = {torch.ops.aten.addmm_: in_place}
        counter = FlopCounterMode(display=False, custom_mapping=mapping)
        counter.mod_tracker = mock.MagicMock(parents=["Global"])  # its hooks refuse autograd.grad
        with counter:
            gradients(model, loss_of)
        return counter.get_total_flops()

    model = with_lora(build()) if has_lora else build()
    stock = work()
    with fused(model) as parts:
        assert work() == stock
    assert parts > KERNELS


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_dropout": 0.3},
        {
            "lora_dropout": 0.3,
            "bias": "all",
            "lora_bias": True,
            "target_modules": ["q_proj", "v_proj"],
        },
        {"use_rslora": True, "target_modules": ["o_proj", "up_proj"]},
    ],
)
def test_lora_equals_stock_and_draws_as_it_does(options):
    assert "LoRA" in assert_as_stock(with_lora(build("Qwen2"), **options))


def test_lora_on_a_trained_conv1d():
    model = with_lora(build("GPT2"), lora_dropout=0.2, fan_in_fan_out=True)
    assert "LoRA" in assert_as_stock(model.requires_grad_(True))


@pytest.mark.parametrize(("dtype", "autocast"), PRECISIONS)
def test_lora_draws_stocks_masks_in_16_bits(dtype, autocast):
    model = with_lora(build().to(dtype), lora_dropout=0.5)
    expected = gradients(copy.deepcopy(model), own_loss, autocast)
    with fused(model) as parts:
        found = gradients(model, own_loss, autocast)
    assert "LoRA" in parts
    assert torch.equal(found["next draw"], expected["next draw"])
    assert_near(flat(found), flat(expected), 0.1)  # other masks would be off by about 1


@pytest.mark.cpu_only("bitsandbytes has kernels of its own for a GPU")
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_lora_on_a_4_bit_base(tmp_path, autocast):
    pytest.importorskip("bitsandbytes")
    build(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    model = with_lora(model, lora_dropout=0.2)
    expected = gradients(model, own_loss, autocast)
    model.zero_grad()
    with fused(model) as parts:
        found = gradients(model, own_loss, autocast)
    assert parts == {*KERNELS, "LoRA"}
    assert_near(flat(found), flat(expected), 0.05 if autocast else 2e-5)


def test_adapters_that_change_in_mid_step():
    def loss_of(model, batch):
        losses = [own_loss(model, batch)]
        with torch.no_grad(), model.disable_adapter():
            losses.append(own_loss(model, batch))
        for layer in loras(model):
            layer.scale_layer(0.5)
        losses.append(own_loss(model, batch))
        for names in (["other"], ["default", "other"]):
            model.base_model.set_adapter(names)
            losses.append(own_loss(model, batch))
        return sum(number * loss for number, loss in enumerate(losses, 1))

    def merged_first(model, batch):
        model.merge_adapter()
        with torch.no_grad():
            reference = own_loss(model, batch)
        model.unmerge_adapter()
        return reference * own_loss(model, batch)

    for function in (loss_of, merged_first):
        model = with_lora(build(), lora_dropout=0.1)
        other = copy.deepcopy(model.peft_config["default"])
        other.init_lora_weights = False
        model.add_adapter("other", other)
        assert "LoRA" in assert_as_stock(model.train(), function, has_user_code=True)


def test_other_tuners_run_as_they_are():
    assert assert_as_stock(with_lora(build(), use_dora=True)) == KERNELS


def test_a_parametrized_weight_is_computed_once():
    model = build()
    nn.utils.parametrizations.spectral_norm(first_layer(model).mlp.up_proj)
    with torch.no_grad():  # so that each step of its power iteration counts
        first_layer(model).mlp.up_proj.parametrizations.weight.original.normal_()
    assert assert_as_stock(model) > KERNELS


def test_forwards_of_other_libraries_are_left_alone(monkeypatch):
    """Liger and the Hub's kernels replace a class's `forward`, a module's own, or a function."""
    model, names = build(num_hidden_layers=1), {"__name__": "liger_kernel.transformers"}
    exec("def same(self, x): return 2 * x\ndef turn(q, k, cos, sin): return q, k", names)
    mlp = first_layer(model).mlp
    mlp.forward = names["same"].__get__(mlp)
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", names["same"])
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", names["turn"])
    assert not assert_as_stock(model)


@pytest.mark.parametrize("has_lora", [False, True])
def test_double_backward(has_lora):
    def penalty(model, batch):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found = torch.autograd.grad(own_loss(model, batch), weights, create_graph=True)
        return sum(gradient.square().sum() for gradient in found)

    model = build("Qwen3", attn_implementation="eager")
    model = with_lora(model, lora_dropout=0.2) if has_lora else model
    assert assert_as_stock(model, penalty) > KERNELS


def test_two_backward_passes_and_the_users_saved_tensor_hooks():
    def twice(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            loss = own_loss(model, batch)
        loss.backward(retain_graph=True)
        return loss

    assert assert_as_stock(build(), twice) > KERNELS


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Bert"])
def test_stocks_checkpointing(family, reentrant):
    model = build(family, "MaskedLM" if family == "Bert" else "CausalLM")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert bool(assert_as_stock(with_lora(model, lora_dropout=0.2))) == reentrant


@pytest.mark.parametrize(
    "name",
    [
        "input_layernorm",
        "mlp",
        "mlp.act_fn",
        "mlp.up_proj.lora_A.default",
        "mlp.up_proj.base_layer",
    ],
)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_comes_in_mid_step_runs(name, is_global):
    def hooked(model, batch):
        def hook(module, _, output):
            if module is chosen:
                output.data.mul_(1.5)

        chosen = first_layer(model).get_submodule(name)
        register = (
            nn.modules.module.register_module_forward_hook
            if is_global
            else chosen.register_forward_hook
        )
        with register(hook):
            return own_loss(model, batch)

    assert_as_stock(with_lora(build()), hooked, has_user_code=True)


@pytest.mark.parametrize(("name", "has_lora"), [("mlp", False), ("self_attn", True)])
def test_a_hook_that_rounds_its_input_in_mid_step(name, has_lora):
    def rounded(model, batch):
        def hook(_, args, kwargs):
            input = args[0] if args else kwargs["hidden_states"]
            input.data = input.data.round()

        module = first_layer(model).get_submodule(name)
        with module.register_forward_pre_hook(hook, with_kwargs=True):
            return own_loss(model, batch)

    model = with_lora(build()) if has_lora else build()
    assert assert_as_stock(model, rounded, has_user_code=True) > KERNELS


def test_a_decorator_that_turns_autocast_off(monkeypatch):
    in_fp32 = torch.autocast(PLACE.type, enabled=False)(modeling_llama.LlamaMLP.forward)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", in_fp32)
    model = build()
    with torch.no_grad():
        for weight in first_layer(model).mlp.parameters():
            weight.mul_(1e-6 if weight.shape[0] == 32 else 1e3)  # the product overflows fp16
    with fused(model) as parts:
        assert flat(gradients(model, autocast=torch.float16))[-100:].isfinite().all()
    assert "gated activation" not in parts


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_cache_has_stocks_dtype_under_autocast(has_grad):
    def keys():
        with torch.autocast(PLACE.type, HALF), torch.set_grad_enabled(has_grad):
            return model(**batch_of(), use_cache=True).past_key_values.layers[0].keys

    model = build()
    expected = keys()
    with fused(model) as parts:
        assert keys().dtype == expected.dtype
    assert "rotary embedding" in parts


def test_a_layer_with_the_users_code_is_left_alone():
    model = build(num_hidden_layers=1)
    first_layer(model).self_attn.register_forward_hook(lambda *_: None)
    assert not assert_as_stock(model)


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func in (F.silu, F.linear) else result


def rounding_its_input(forward):
    def patch(module, input):
        input.data = input.data.round()
        return forward(module, input)

    return patch


def on_class(module, name, change):
    return mock.patch.object(type(module), name, change(getattr(type(module), name)))


CHANGES = {
    "a class's forward": lambda layer: on_class(layer.mlp, "forward", rounding_its_input),
    "a class's call": lambda layer: on_class(layer.mlp.act_fn, "__call__", rounding_its_input),
    "a helper": lambda _: mock.patch.object(modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    "F.linear": lambda _: mock.patch.object(F, "linear", lambda x, weight, bias: x @ weight.T / 2),
    "F.silu": lambda _: mock.patch.object(F, "silu", lambda x, inplace=False: F.gelu(x)),
    "torch.rsqrt": lambda _: mock.patch.object(torch, "rsqrt", torch.sqrt),
    "a setting": lambda layer: mock.patch.object(layer.input_layernorm, "variance_epsilon", 0.01),
    "a module": lambda layer: mock.patch.dict(layer.mlp._modules, act_fn=nn.GELU()),
    "a mode": lambda _: Halving(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_step_takes_effect(change):
    def changed(model, batch):
        loss = own_loss(model, batch)
        with CHANGES[change](first_layer(model)):
            return loss + own_loss(model, batch)

    assert assert_as_stock(build(), changed, has_user_code=True) > KERNELS


def test_a_patch_of_one_of_loras_methods(monkeypatch):
    model = with_lora(build())
    monkeypatch.setattr(type(loras(model)[0]), "_cast_input_dtype", lambda _, x, dtype: x.tanh())
    assert not assert_as_stock(model)


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, None), *PRECISIONS[:2]])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_weights_that_are_edited_before_backward(family, dtype, autocast):
    def edited(model, batch):
        loss = own_loss(model, batch)
        for weight in first_layer(model).parameters():
            weight.data.mul_(-1.5)
        return loss

    model = build(family).to(dtype)
    expected = gradients(copy.deepcopy(model), edited, autocast)
    with fused(model, has_user_code=True):
        found = gradients(model, edited, autocast)
    assert_near(
        flat(found), flat(expected), 2e-5 if (dtype, autocast) == (torch.float32, None) else 0.1
    )


def test_16_bit_hidden_states_can_be_edited_in_place():
    def edited(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + output.hidden_states[1].mul_(2).mean()

    model = build().bfloat16()
    expected = gradients(copy.deepcopy(model), edited)
    with fused(model, has_user_code=True) as parts:
        assert_near(flat(gradients(model, edited)), flat(expected), 0.05)
    assert parts > KERNELS


def lookalike(base, source):
    """A class of transformers' own, as far as anyone can tell."""
    names = {"__name__": base.__module__, "torch": torch}
    exec(f"def forward(self, x):\n    {source}", names)
    return type(
        base.__name__, (base,), {"forward": names["forward"], "__module__": base.__module__}
    )


@pytest.mark.parametrize(
    ("product", "is_gated"),
    [
        ("self.up_proj(x) * self.act_fn(self.gate_proj(x))", True),
        ("self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x)", False),
        ("self.act_fn(self.gate_proj(x)) * self.up_proj(x).detach()", False),
        ("self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 1.0001", False),
        ("self.act_fn(self.gate_proj(x)) * self.up_proj(x) * (1 if len(x) < 99 else 2)", False),
        ("self.act_fn(self.gate_proj(x)) * self.up_proj(x) * self.config.pretraining_tp", False),
    ],
)
def test_an_mlp_is_known_by_what_it_computes(product, is_gated):
    mlp = first_layer(build(num_hidden_layers=1)).mlp
    mlp.__class__ = lookalike(type(mlp), f"return self.down_proj({product})")
    assert bool(recognition.gated_mlp_of(mlp)) == is_gated


@pytest.mark.parametrize(
    ("result", "form"),
    [
        ("self.weight * normed.to(x.dtype)", (0.0, True)),
        ("(self.weight * normed).to(x.dtype)", (0.0, False)),
        ("((1 + self.weight.float()) * normed).to(x.dtype)", (1.0, False)),
        ("((2 + self.weight.float()) * normed).to(x.dtype)", None),
        ("self.weight * normed", None),
        ("self.weight * (normed - normed.mean(-1, keepdim=True)).to(x.dtype)", None),
    ],
)
def test_a_norm_is_known_by_where_it_rounds(result, form):
    normed = "x.float() / (x.float().square().mean(-1, True) + self.variance_epsilon).sqrt()"
    cls = lookalike(modeling_llama.LlamaRMSNorm, f"normed = {normed}; return {result}")
    norm = recognition.rms_norm_of(cls(8).bfloat16(), torch.bfloat16)
    assert (norm and norm[2:]) == form


def test_another_rotation_is_left_alone():
    assert "rotary embedding" not in assert_as_stock(build("Cohere"))
