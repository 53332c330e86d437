"""One row that is too long for one layer is cut along its length, to stock's numbers."""

import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from counting import Counter
from experiments import arguments, assert_near, long_task, weight_update
from gpus import MIB, room
from leantrainer.schedule import pieces
from process_memory import memory_cap
from scarcity import no_room, schedules_of, train_both

peft = pytest.importorskip("peft")
ONE_ROW = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": 1}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_LEAST_PIECE_BYTES", 1)


def tiny(family="Llama", adapters=None, **options):
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 50}
        config = getattr(transformers, f"{family}Config")(**sizes | options, initializer_range=0.2)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if adapters is not None:
            lora = {"target_modules": "all-linear", "init_lora_weights": False} | adapters
            model = peft.get_peft_model(model, peft.LoraConfig(**lora))
        return model, [{"input_ids": row, "labels": row} for row in torch.randint(3, 50, (1, 21))]

    return build


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(input_ids=inputs["input_ids"]).logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    "build",
    [
        tiny(),
        tiny(adapters={"use_dora": True}),
        tiny(adapters={}, attn_implementation="eager"),
        tiny("Gemma2", attn_implementation="eager", sliding_window=5),
        tiny("Mixtral", num_local_experts=3),
    ],
    ids=["plain", "DoRA", "eager attention", "norms after", "experts"],
)
def test_pieces_give_stocks_update(tmp_path, small_pieces, build):
    trainer = train_both(tmp_path, build, no_room, OwnLoss, **ONE_ROW)
    assert schedules_of(trainer)[-1].cuts_length


@pytest.mark.skipif(transformers.__version__ < "5", reason="its layers cannot ask for attention")
@pytest.mark.parametrize("padded", [False, True])
def test_queries_of_torchs_attention_keep_their_mask(tmp_path, small_pieces, monkeypatch, padded):
    queries, attend = [], pieces._attend_some
    monkeypatch.setattr(pieces, "_is_quadratic", lambda *_: True)
    monkeypatch.setattr(
        pieces, "_attend_some", lambda *a, **k: queries.append(a[3].shape[2]) or attend(*a, **k)
    )

    def build():
        model, data = tiny()()
        data[0]["attention_mask"] = (torch.arange(21) != (4 if padded else -1)).long()
        return model, data

    train_both(tmp_path, build, no_room, **ONE_ROW)
    assert 0 < max(queries) < 21


def test_a_piece_is_recomputed_with_its_own_dropout_and_adapter(tmp_path, small_pieces):
    """The loss is linear in B where nothing follows, so its gradient must give the loss back."""

    class TurnsItOff(leantrainer.Trainer):
        def compute_loss(self, model, inputs, **_):
            states = model.base_model.model.model(inputs["input_ids"]).last_hidden_state
            with torch.no_grad(), model.disable_adapter():
                plain = model.base_model.model.model(inputs["input_ids"]).last_hidden_state
            self.gain = (states - plain).sum()
            model.eval()
            return self.gain

    lora = {"target_modules": r".*1\.mlp\.down_proj", "lora_dropout": 0.5}
    model, data = tiny(adapters=lora)()
    model.base_model.model.model.norm = torch.nn.Identity()
    trainer = TurnsItOff(model, arguments(tmp_path, **ONE_ROW), train_dataset=data)
    (up,) = (weight for name, weight in model.named_parameters() if "lora_B" in name)
    before = up.detach().clone()
    no_room(model)
    trainer.train()
    gradient = (before - up) / trainer.args.learning_rate
    assert (gradient * before).sum().item() == pytest.approx(trainer.gain.item(), rel=1e-3)
    assert schedules_of(trainer)[-1].cuts_length


def test_a_feed_forward_that_mixes_tokens_stays_whole(tmp_path, small_pieces, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    code = "def forward(m, x): return m.down_proj(m.up_proj(x.cumsum(1)) * m.gate_proj(x))"
    exec(code, names := {"__name__": mlp.__module__})
    monkeypatch.setattr(mlp, "forward", names["forward"])
    train_both(tmp_path, tiny(), no_room, OwnLoss, **ONE_ROW)


def test_pieces_repeat_no_more_products_than_checkpointing(tmp_path, small_pieces, monkeypatch):
    def flops(is_cut):
        monkeypatch.setattr(pieces, "_LEAST_PIECE_BYTES", 1 if is_cut else 2**30)
        model, data = tiny(intermediate_size=32)()
        args = arguments(tmp_path, **ONE_ROW | {"max_steps": 2})
        trainer = leantrainer.make_lean(OwnLoss)(model, args, train_dataset=data)
        counter, totals = Counter(), []

        class Counts(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                totals.append(counter.flops)

        trainer.add_callback(Counts)
        with counter:
            trainer.train()
        return totals[1] - totals[0]

    no_room(None)
    assert flops(True) <= flops(False)


def one_long_row(folder, cap):
    def build(cls, **options):
        model, data = long_task("causal", 1, 1024, width=8192, **options)
        return cls(model, arguments(folder, **ONE_ROW), train_dataset=data)

    stock = build(transformers.Trainer)
    expected, scores = weight_update(stock), stock.evaluate(stock.train_dataset)
    warm = build(leantrainer.Trainer)
    warm.train()
    warm.evaluate(warm.train_dataset)
    stock, ours = build(transformers.Trainer), build(leantrainer.Trainer)
    with cap():
        with pytest.raises(RuntimeError, match="memory"):
            stock.train()
        assert_near(weight_update(ours), expected)
        found = ours.evaluate(ours.train_dataset)
    assert found["eval_loss"] == pytest.approx(scores["eval_loss"], rel=1e-4)
    assert all(schedule.cuts_length for schedule in schedules_of(ours))


def on_a_capped_cpu(folder):
    one_long_row(folder, lambda: memory_cap(48 * MIB))


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_a_row_whose_feed_forward_takes_twice_the_room(tmp_path):
    run_in_child(on_a_capped_cpu, str(tmp_path))


@pytest.mark.gpu
def test_that_row_on_a_gpu(tmp_path):
    one_long_row(tmp_path, lambda: room(48))
