"""One copy of a head's or an embedding's gradient, under accumulation and with tied weights."""

import pytest
import torch
import transformers
from torch import nn

import leantrainer
from experiments import arguments, carries_no_hooks, task
from gpus import MIB, PLACE
from leantrainer import LeanConfig
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.head.single_gradients import SingleGradients
from leantrainer.ops import gradient_shares
from scarcity import fail_at, first_layer, limit_rows, plans_of, train_both

TIGHT = LeanConfig(scratch=8 << 10)  # less than the tiny models' heads


@pytest.fixture
def receivers(monkeypatch):
    """The weights whose `.grad` a backward pass was given."""
    found, receiver = [], gradient_shares.receiver

    def noting(node):
        if (weight := receiver(node)) is not None:
            found.append(weight)
        return weight

    monkeypatch.setattr(gradient_shares, "receiver", noting)
    return found


def in_peace(model):
    pass


@pytest.mark.parametrize(
    ("name", "uses", "options"),
    [
        ("causal", 2, {"gradient_accumulation_steps": 2}),
        ("tied", 2, {}),
        ("tied", 2, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}),
        ("capped", 2, {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1}),
        ("masked", 2, {"gradient_accumulation_steps": 2}),
        ("seq2seq", 3, {"gradient_accumulation_steps": 2}),
    ],
)
def test_the_update_is_stocks(tmp_path, receivers, name, uses, options):
    ours = train_both(tmp_path, lambda: task(name, examples=24), in_peace, lean=TIGHT, **options)
    assert len(receivers) == uses * 3 * options.get("gradient_accumulation_steps", 1)
    assert carries_no_hooks(ours.model)
    assert not gradient_shares.takes_shares(receivers[0])


@pytest.mark.parametrize(
    "squeeze",
    [
        lambda model: fail_at(first_layer(model), 2, in_backward=True),
        lambda model: limit_rows(model, 1, in_backward=True),
    ],
    ids=["in the second batch", "until it is in micro-batches"],
)
def test_a_failure_after_the_heads_share_was_added(tmp_path, receivers, squeeze):
    options = {"lean": TIGHT, "gradient_accumulation_steps": 2}
    assert plans_of(train_both(tmp_path, lambda: task("tied"), squeeze, **options))
    assert receivers


def test_the_users_code_gets_each_gradient_whole(tmp_path, receivers):
    class Own(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    options = {"lean": TIGHT, "gradient_accumulation_steps": 2}
    train_both(tmp_path, lambda: task("tied"), in_peace, Own, **options)
    assert not receivers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_idx": 3},
        {"scale_grad_by_freq": True},
        {"max_norm": 1.0},
        pytest.param({"sparse": True}, marks=pytest.mark.cpu_only),
    ],
    ids=str,
)
def test_an_embedding_sums_repeated_words_as_stock_does(options, dtype):
    def gradient(summing):
        torch.manual_seed(0)
        table = nn.Embedding(300, 16, **options).to(PLACE, dtype)
        ids = torch.randint(9, (7, 5), dtype=torch.int32).to(PLACE).T
        with SingleGradients(table, TIGHT if summing else LeanConfig()).summing():
            for _ in range(2):
                table(ids).mul_(3).square().sum().backward()
        return table.weight.grad.to_dense()

    assert torch.equal(gradient(True), gradient(False))


WORDS, WIDTH = 2**15, 128
COPY = WORDS * WIDTH * 4


def large_head(name):
    return task(name, vocab_size=WORDS, hidden_size=WIDTH)


@pytest.mark.parametrize(("name", "gradients"), [("causal", 2), ("tied", 1)])
def test_a_count_finds_no_second_copy(name, gradients):
    model, data = large_head(name)
    batch = transformers.default_data_collator(data[:4])
    run = DryRun(model, Setup(LeanConfig(scratch=MIB), 75))
    for accumulates in (False, True):
        usage = run.train(batch, accumulates=accumulates)
        assert gradients * COPY <= usage.peak - usage.weights < (gradients + 0.25) * COPY


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "gradients"), [("causal", 2), ("tied", 1)])
def test_a_gpu_holds_no_second_copy(tmp_path, name, gradients):
    class Peak(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()

        def on_pre_optimizer_step(self, *_, **__):
            self.growth = torch.cuda.max_memory_allocated() - self.before

    (model, data), peak = large_head(name), Peak()
    settings = arguments(tmp_path, max_steps=2, gradient_accumulation_steps=2)
    lean = LeanConfig(scratch=MIB)
    leantrainer.Trainer(model, settings, train_dataset=data, callbacks=[peak], lean=lean).train()
    assert gradients * COPY <= peak.growth < (gradients + 0.25) * COPY


@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_a_hook_on_the_weights_node_sees_each_gradient_whole(register):
    def seen(config):
        torch.manual_seed(0)
        table, norms = nn.Embedding(300, 16).to(PLACE), []
        ids = torch.arange(9, device=PLACE)
        node = torch.autograd.graph.get_gradient_edge(table.weight).node
        getattr(node, register)(lambda *gradients: norms.append(gradients[-1][0].norm().item()))
        with SingleGradients(table, config).summing():
            for _ in range(2):
                leantrainer.linear_cross_entropy(table(ids), table.weight, ids.flip(0)).backward()
        return norms

    assert seen(TIGHT) == seen(LeanConfig())
