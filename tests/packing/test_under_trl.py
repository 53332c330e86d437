"""TRL's trainers do not read the padding, and keep their update and their logged figures."""

import contextlib

import pytest
import torch
import transformers

from counting import Counter
from experiments import BERT
from gpus import PLACE
from leantrainer.head.head_call import is_generating
from quantized import trained_update
from scarcity import pack_any_size
from trl_experiments import SETTINGS, assert_same_run, lora, model_for, trl_runs

STEPS = 3
SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
SAMPLING = {
    "num_generations": 2,
    "generation_kwargs": {"sequence_bias": [[[2], 4.0]]},
}  # ends early
OPTIONS = {
    "SFT": {},
    "SFT-left": {"loss_type": "dft"},
    "DPO": {},
    "DPO-lora": {},
    "KTO": {},
    "GRPO": SAMPLING | {"gradient_checkpointing": True},
    "GRPO-lora-kept": SAMPLING | {"beta": 0.1},
    "Reward": {},
    "Reward-left": {},
}
MASKS_AT_THE_HEAD = hasattr(pytest.importorskip("trl.trainer.utils"), "FusedCausalLMOutput")


def uneven(rows, shortest, seed):
    """Every other text is long."""
    lengths = (shortest + (40 if row % 2 == 0 else row % 3) for row in range(rows))
    return [
        "".join(f"w{3 + (seed + row * word + word + row) % 90} " for word in range(length))
        for row, length in enumerate(lengths)
    ]


def reward_model(_):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**BERT | SIZES, num_labels=1, pad_token_id=0)
    return transformers.LlamaForSequenceClassification(config)


def padding_on_the_left(collator):
    def collate(examples):
        batch = collator(examples)
        for row, mask in enumerate(batch["attention_mask"].clone()):
            for name in {"input_ids", "attention_mask", "labels"} & batch.keys():
                if name == "labels":
                    batch[name][row, 0] = -100  # or it would be predicted from the padding
                batch[name][row] = batch[name][row].roll(int((mask == 0).sum()))
        return batch

    return collate


class LastStep(Counter, transformers.TrainerCallback):
    """Counts the last step but for its sampling, and how many of its positions are real."""

    def __init__(self):
        super().__init__()
        self.counting = contextlib.ExitStack()

    def on_step_begin(self, args, state, control, **_):
        self.real = self.whole = 0
        if state.global_step == STEPS - 1:
            self.counting.enter_context(self)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before, result = self.flops, super().__torch_dispatch__(func, types, args, kwargs)
        if self.flops != before and is_generating():
            self.flops = before
        return result

    def note(self, module, args, kwargs):
        if not is_generating():
            products = 3 if torch.is_grad_enabled() else 1
            self.real += products * kwargs["attention_mask"].sum().item()
            self.whole += products * kwargs["attention_mask"].numel()


def run(folder, case, is_lean):
    name = case.split("-")[0]
    settings = SETTINGS | {"output_dir": str(folder), "use_cpu": not is_lean or PLACE.type == "cpu"}
    settings |= {"max_steps": STEPS, "learning_rate": 0.01, "gradient_checkpointing": False}
    make_model = reward_model if name == "Reward" else lambda role: model_for(role, **SIZES)
    more = {"peft_config": lora()} if "lora" in case else {}
    trainer = trl_runs.build(name, make_model, settings | OPTIONS[case], is_lean, rows=4, **more)
    if "left" in case:
        trainer.data_collator = padding_on_the_left(trainer.data_collator)
    transformers.set_seed(0)
    trainer.add_callback(last := LastStep())
    for model in () if is_lean else {trainer.model, getattr(trainer, "ref_model", None)} - {None}:
        for module in model.modules():
            if isinstance(module, transformers.LlamaModel):
                module.register_forward_pre_hook(last.note, with_kwargs=True)
    with last.counting:
        return (trainer, trained_update(trainer)), last


@pytest.fixture(autouse=True)
def _uneven_texts(monkeypatch):
    monkeypatch.setattr(trl_runs, "_texts", uneven)
    pack_any_size()


def padding_fallbacks(trainer):
    return [item for item in trainer.lean_report().fallbacks if item.part == "padding"]


@pytest.mark.cpu_only("the extension's products are counted only there")
@pytest.mark.parametrize("case", OPTIONS)
def test_the_work_is_that_of_the_real_tokens(tmp_path, case):
    stock, whole = run(tmp_path, case, False)
    ours, packed = run(tmp_path, case, True)
    assert_same_run(ours, stock)
    share, is_read = whole.real / whole.whole, False
    assert share < 0.65
    if case == "KTO" and not MASKS_AT_THE_HEAD:  # it logs the sum of all the logits
        share, is_read = 1, True
    if "kept" in case and not MASKS_AT_THE_HEAD:  # the reference's pass, which is a third
        share, is_read = (1 + 2 * share) / 3, True
    assert bool(padding_fallbacks(ours[0])) == is_read
    assert packed.flops <= 1.1 * share * whole.flops


@pytest.mark.gpu
def test_preference_pairs_on_a_gpu(tmp_path):
    ours, _ = run(tmp_path, "DPO", True)
    assert_same_run(ours, run(tmp_path, "DPO", False)[0])
    assert ours[0].lean_report().skipped["padding"] == STEPS - 1
