"""A few layers stand for all that are like them, and no count changes by a byte."""

import pytest
import torch
import transformers

from leantrainer import LeanConfig, estimate
from leantrainer.estimation import search
from leantrainer.estimation.counted_steps import CountedSteps
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.made_up_batches import MadeUpBatches
from leantrainer.estimation.optimizers import optimizer_named
from leantrainer.estimation.tasks import model_and_task
from leantrainer.schedule.plan import EVERY_LAYER, Schedule
from small_configs import llama

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 300}
CONFIGS = {
    "llama": llama(num_hidden_layers=13),
    "gemma2": transformers.Gemma2Config(
        **SIZES, num_hidden_layers=10, num_key_value_heads=1, head_dim=16, sliding_window=8
    ),
    "t5": transformers.T5Config(
        d_model=32, d_ff=64, num_layers=6, num_heads=2, vocab_size=300, decoder_start_token_id=0
    ),
}


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    monkeypatch.setattr(search, "_MOST", 2)


@pytest.mark.parametrize(
    ("name", "lean"), [("llama", LeanConfig()), ("gemma2", None), ("t5", LeanConfig())]
)
def test_each_kind_of_pass_has_the_counts_of_all_the_layers(name, lean):
    model, task = model_and_task(CONFIGS[name], None)
    batches = MadeUpBatches(model, task, 256)
    setup, batch = Setup(lean, 75, torch.float16, is_short=True), batches(2, 256)
    half = sum(weight.nbytes for weight in model.parameters()) // 2

    def counts(repeats):
        adamw = optimizer_named("adamw", on_gpu=True)
        run = CountedSteps(model, setup, adamw, batches(1, 8), repeats, evaluates=True).dry_run
        found = [
            run.train(batch),
            run.train(batch, Schedule(2, recomputed=7), accumulates=True),
            run.train(batch, Schedule(2, 1, EVERY_LAYER), gradient_room=half),
            run.evaluate(batch),
        ]
        assert run.repeats_layers == (repeats is None)
        return found

    assert counts(repeats=None) == counts(repeats=False)


def test_an_estimate_is_the_same_and_runs_all_the_layers_only_once(monkeypatch):
    calls = []
    norm = transformers.models.llama.modeling_llama.LlamaRMSNorm

    def noting(module, *args, **kwargs):
        calls.append(module)
        return torch.nn.Module.__call__(module, *args, **kwargs)

    def estimated(layers):
        calls.clear()
        needs = estimate(llama(num_hidden_layers=layers), 2, 64, lora_rank=2, precision="fp16")
        return needs.to_dict(), len(calls)

    monkeypatch.setattr(norm, "__call__", noting)
    (_, fewest), (short, norms) = estimated(5), estimated(8)
    assert norms == fewest + 2 * 3
    monkeypatch.setattr(DryRun, "check_repeats", lambda run, batch, _: run.train(batch))
    assert estimated(8)[0] == short


class Stack(torch.nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        block = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(8))
        self.layers = torch.nn.ModuleList(block)

    def forward(self, states):
        kept = []
        for number, layer in enumerate(self.layers):
            states = layer(states)
            if self.habit == "works between":
                states = states.sin()
            if self.habit == "treats one apart" and number == 5:
                kept.append(layer[0].weight.sin().mean())
            if self.habit == "reads what a layer left":
                kept.append(vars(layer[0]).pop("left").mean())
        return {"loss": states.sum() + sum(kept)}


@pytest.mark.parametrize("habit", ["works between", "treats one apart", "reads what a layer left"])
def test_a_model_that_does_not_allow_it_is_counted_in_full(monkeypatch, habit):
    def leaving(module, states):
        module.left = torch.nn.functional.linear(states, module.weight, module.bias)
        return module.left

    if habit == "reads what a layer left":
        monkeypatch.setattr(torch.nn.Linear, "forward", leaving)
    batch = {"states": torch.zeros(32, 64)}
    checked, plain = (DryRun(Stack(habit), Setup(None, None)) for _ in range(2))
    checked.check_repeats(batch, evaluates=False)
    assert not checked.repeats_layers and checked.train(batch) == plain.train(batch)
