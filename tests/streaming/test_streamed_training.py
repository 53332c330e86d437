"""A model that is offloaded, or too large for the device, trains to stock's numbers."""

import copy
import errno
import gc
import hashlib
import os
from unittest import mock

import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_near, assert_same_prediction, task, word_tokenizer
from gpus import MIB, PLACE, room
from leantrainer import LeanConfig
from leantrainer.base.streamed import bytes_away
from leantrainer.ops import pages
from leantrainer.streaming import lost_adapters, streaming
from leantrainer.streaming.residence import Residence
from process_memory import peak_growth, private_bytes
from streaming.streamed_runs import (
    loaded,
    notes_of,
    offloaded,
    rows,
    saved_llama,
    small_device,
    streamed_bytes,
    trained,
    trainer_for,
    update_of,
    warm_up,
    with_lora,
)

STOCK = transformers.Trainer
ADAM = {
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
    "max_grad_norm": 1.0,
}
NO_RAM = LeanConfig(host_memory=0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = saved_llama(tmp_path_factory.mktemp("model"))
    warm_up(tmp_path_factory.mktemp("warm"))

    def digest():
        return hashlib.md5((folder / "model.safetensors").read_bytes()).digest()

    before = digest()
    yield folder
    assert digest() == before


@pytest.fixture(autouse=True)
def no_earlier_models():
    gc.collect()


@pytest.fixture(scope="module")
def lora_reference(files, tmp_path_factory):
    stock = trainer_for(with_lora(loaded(files)), tmp_path_factory.mktemp("stock"), STOCK)
    update, prediction = update_of(stock), stock.predict(rows())
    prompt = rows()[0]["input_ids"][None].to(PLACE)
    tokens = stock.model.generate(prompt, max_new_tokens=3, do_sample=False).cpu()
    return update, prediction, tokens, stock.model.merge_and_unload().cpu().state_dict()


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, weight in found.items():
        torch.testing.assert_close(weight.cpu(), expected[name].cpu(), rtol=1e-4, atol=1e-5)


ARRIVALS = [
    pytest.param(offloaded, None, id="disk"),
    pytest.param(loaded, None, id="on the CPU", marks=pytest.mark.gpu),
    pytest.param(loaded, NO_RAM, id="on the CPU, no RAM", marks=pytest.mark.gpu),
    pytest.param(
        lambda files: offloaded(files, ("cpu", "disk")), NO_RAM, id="both", marks=pytest.mark.gpu
    ),
]


@pytest.mark.parametrize(("arrive", "lean"), ARRIVALS)
def test_lora_and_the_rest_of_its_script(tmp_path, files, lora_reference, arrive, lean):
    update, prediction, tokens, merged = lora_reference
    with small_device():
        trainer = trainer_for(with_lora(arrive(files)), tmp_path, lean=lean)
        assert_near(update_of(trainer), update)
        assert_same_prediction(trainer.predict(rows()), prediction, 1e-4)
        prompt = rows()[0]["input_ids"][None].to(PLACE)
        found = trainer.model.generate(prompt, max_new_tokens=3, do_sample=False)
        assert torch.equal(found.cpu(), tokens)
        trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_weights(loaded(tmp_path / "merged").state_dict(), merged)
    assert "drawn again" not in notes_of(trainer)
    assert not trainer.lean_report().fallbacks
    if PLACE.type == "cuda":
        assert ("from the model's own files" if lean else "from RAM") in notes_of(trainer)


@pytest.mark.gpu
def test_stock_cannot_move_that_model(tmp_path, files):
    with small_device(), pytest.raises(torch.OutOfMemoryError):
        trainer_for(loaded(files), tmp_path, STOCK)


@pytest.mark.large
@pytest.mark.usefixtures("files")
def test_all_the_weights_train_save_and_resume(tmp_path):
    files = saved_llama(tmp_path / "model", tied=True)
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    options = ADAM | saving | {"load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    start = trained(loaded(files))
    expected = update_of(trainer_for(loaded(files), tmp_path / "stock", STOCK, **options))
    last = trained(loaded(tmp_path / "stock" / "checkpoint-2")) - start
    for name, resume in (("ours", None), ("resumed", str(tmp_path / "stock" / "checkpoint-1"))):
        gc.collect()
        with small_device():
            model = loaded(files) if PLACE.type == "cuda" else offloaded(files)
            trainer = trainer_for(model, tmp_path / name, **options)
            trainer.train(resume)
            assert_near(trained(trainer.model) - start, expected, 1e-3)
            assert_near(trained(loaded(tmp_path / name / "checkpoint-2")) - start, last, 1e-3)
        del model, trainer


@pytest.mark.gpu
def test_a_frozen_weight_is_read_twice_a_batch_in_any_number_of_pieces(tmp_path, files):
    fetched = []

    class Counts(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            fetched.append(Residence.on(PLACE).queue.fetched)

    with small_device():
        trainer = trainer_for(with_lora(loaded(files)), tmp_path, max_steps=3)
        trainer.train_dataset = rows(4, 24)
        trainer.add_callback(Counts)
        weights = list(trainer.model.parameters())
        held = sum(weight.nbytes for weight in weights) - bytes_away(weights)
        peak = held + peak_growth(trainer.train, PLACE)
        assert 0 < fetched[2] - fetched[1] <= 2 * streamed_bytes()
    assert trainer.lean_report().recoveries[-1].schedule.recomputed
    assert trainer.lean_report().saving.lean_bytes == pytest.approx(peak, rel=0.25)


@pytest.mark.gpu
def test_a_model_that_fits_keeps_its_own_parameters(tmp_path, files):
    trainer = trainer_for(with_lora(loaded(files)), tmp_path, max_steps=1)
    trainer.train()
    assert {type(weight) for weight in trainer.model.parameters()} == {torch.nn.Parameter}


@pytest.mark.gpu
@pytest.mark.parametrize("own_loss", [False, True])
def test_weights_that_leave_no_room_for_a_step_make_way(tmp_path, files, lora_reference, own_loss):
    class OwnLoss(leantrainer.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    model = with_lora(loaded(files)).to(PLACE)
    with room(0):
        trainer = trainer_for(model, tmp_path, OwnLoss if own_loss else leantrainer.Trainer)
        assert_near(update_of(trainer), lora_reference[0])


@pytest.mark.gpu
def test_a_layer_that_cannot_fit_is_named_before_training(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=211))
    with room(8), pytest.raises(torch.OutOfMemoryError, match=r"even one layer .* 25\.0 MiB"):
        trainer_for(model, tmp_path)
    assert all(type(w) is torch.nn.Parameter and w.is_cpu for w in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["truncated", "overwritten", "deleted"])
def test_a_file_that_changes_is_named(tmp_path, change):
    path = saved_llama(tmp_path / "model") / "model.safetensors"
    with small_device():
        trainer = trainer_for(with_lora(offloaded(path.parent)), tmp_path, lean=NO_RAM)
        loss = trainer.evaluate()["eval_loss"]
        if change == "deleted":
            path.unlink()
            assert trainer.evaluate()["eval_loss"] == loss
            return
        with path.open("r+b") as file:
            file.truncate(MIB) if change == "truncated" else file.write(b" ")
        with pytest.raises(OSError, match="has changed since it was loaded") as caught:
            trainer.train()
    assert os.path.samefile(caught.value.filename, path)


@pytest.mark.gpu
def test_an_edit_that_the_disk_has_no_room_for_changes_nothing(tmp_path, files):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with small_device():
        weight = trainer_for(offloaded(files), tmp_path, lean=NO_RAM).model.model.layers[-1]
        weight = weight.mlp.up_proj.weight
        before = weight.detach().cpu()
        with (
            mock.patch.object(pages._C, "pages_create", side_effect=full),
            pytest.raises(OSError, match="No space left"),
        ):
            weight.data.zero_()
        assert torch.equal(weight.cpu(), before)


@pytest.mark.gpu
def test_a_streamed_model_is_copied_cast_pickled_and_moved(tmp_path, files):
    expected = loaded(files).state_dict()
    with small_device():
        model = trainer_for(loaded(files), tmp_path).model
        twin = copy.deepcopy(model.model.layers[-1])
        for weight in twin.parameters():
            weight.data.mul_(2)
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        model.half().cpu()
    assert_same_weights(torch.load(tmp_path / "weights.pt"), expected)
    assert_same_weights(model.state_dict(), {k: v.half() for k, v in expected.items()})
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    doubled = 2 * expected["model.layers.7.mlp.up_proj.weight"]
    assert torch.equal(twin.mlp.up_proj.weight.cpu(), doubled)


@pytest.mark.gpu
def test_an_edit_of_a_streamed_weight_before_its_recomputation_raises(tmp_path, files):
    class Edits(leantrainer.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            loss = super().compute_loss(model, *args, **kwargs)
            for layer in model.base_model.model.model.layers:
                layer.mlp.up_proj.base_layer.weight.data.mul_(2)
            return loss

    with small_device(), pytest.raises(RuntimeError, match="streamed weight was changed"):
        trainer = trainer_for(with_lora(loaded(files)), tmp_path, Edits)
        trainer.train_dataset = rows(4, 24)
        trainer.train()


def test_adapters_that_cannot_be_drawn_as_they_were_are_named(tmp_path, files):
    peft = pytest.importorskip("peft")
    model = offloaded(files)
    torch.rand(3)
    trainer = trainer_for(peft.get_peft_model(model, peft.LoraConfig()), tmp_path)
    assert "drawn again" in notes_of(trainer)
    weights = dict(trainer.model.named_parameters())
    assert all(w.std() > 0 for name, w in weights.items() if "lora_A" in name)
    assert all(w.requires_grad == ("lora_" in name) for name, w in weights.items())
    assert list(trainer.model.peft_config) == ["default"]


@pytest.mark.gpu
def test_trl_loads_a_model_and_its_reference_by_name(tmp_path, files):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = [{"prompt": "w5", "chosen": f"w{n}", "rejected": f"w{n + 9}"} for n in range(10, 14)]

    def run(cls, **loading):
        args = arguments(tmp_path, trl.DPOConfig, max_steps=2, bf16=False, learning_rate=1e-2)
        args.model_init_kwargs = loading
        data = datasets.Dataset.from_list(pairs)
        return update_of(
            cls(str(files), args=args, train_dataset=data, processing_class=word_tokenizer())
        )

    lean_class = leantrainer.make_lean(trl.DPOTrainer)
    expected = run(lean_class)  # TRL's own loss needs Triton on a GPU
    with small_device():
        found = run(lean_class, max_memory={0: 12 * MIB, "cpu": "1GiB"})
    assert_near(found, expected, 1e-3)


@pytest.mark.two_gpus
def test_two_gpus_that_cannot_hold_it_give_data_parallels_update(tmp_path, files):
    def run():
        return update_of(
            trainer_for(with_lora(loaded(files), lora_dropout=0.1), tmp_path, cls, **halves)
        )

    cls, halves = STOCK, {"per_device_train_batch_size": 2}
    expected, cls = run(), leantrainer.Trainer
    with small_device():
        assert_near(run(), expected)


@pytest.mark.two_gpus
def test_a_model_spread_over_two_gpus_and_the_disk(tmp_path, files):
    def run(cls, last):
        places = {f"model.layers.{index}": (0, 1, last)[index % 3] for index in range(8)}
        places |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb"), 0)
        places |= dict.fromkeys(("model.norm", "lm_head"), 1)
        model = loaded(files, device_map=places, offload_folder=tmp_path)
        return update_of(trainer_for(with_lora(model), tmp_path, cls, max_steps=1))

    assert_near(run(leantrainer.Trainer, "disk"), run(STOCK, 0))


def within_half_its_weights(folder):
    def run(cls, lean=None):
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=211))
        return update_of(trainer_for(with_lora(model), folder, cls, lean))

    expected = run(STOCK)
    run(leantrainer.Trainer)
    gc.collect()
    limit = LeanConfig(memory_limit=private_bytes() + 48 * MIB)
    assert_near(run(leantrainer.Trainer, limit), expected)


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_a_limit_of_half_the_weights_on_a_cpu(tmp_path):
    run_in_child(within_half_its_weights, str(tmp_path))


@pytest.mark.parametrize("options", [{}, {"bias": "all"}], ids=["plain", "biases"])
def test_a_constructor_that_was_interrupted_loses_no_adapter(tmp_path, files, options):
    expected, model = with_lora(loaded(files), **options), with_lora(offloaded(files), **options)
    with (
        mock.patch.object(lost_adapters, "_drawn_again", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        trainer_for(model, tmp_path)
    assert torch.equal(trained(trainer_for(model, tmp_path).model), trained(expected))


@pytest.mark.gpu
def test_weights_make_way_for_the_adapters_that_are_drawn_again(tmp_path, files):
    expected, model = with_lora(loaded(files)), with_lora(offloaded(files))
    draw, away = lost_adapters._drawn_again, []

    def needs_room(*args):
        away.append(bytes_away(model.parameters()))
        if away[-1] <= away[0]:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return draw(*args)

    with mock.patch.object(lost_adapters, "_drawn_again", needs_room):
        trainer = trainer_for(model, tmp_path)
    assert torch.equal(trained(trainer.model), trained(expected))


def test_values_that_offloading_has_discarded_are_named(tmp_path, files):
    peft = pytest.importorskip("peft")
    model = with_lora(offloaded(files), init_lora_weights=True)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(with_lora(loaded(files))))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"layers\.2\..*lora_A.* has lost its values"):
            trainer_for(model, tmp_path)


@pytest.mark.cpu_only("only a CPU moves weights that are on it already")
def test_a_view_of_a_weight_keeps_following_it(tmp_path, files):
    model = offloaded(files)
    first, second = (layer.mlp.up_proj.weight for layer in model.model.layers[:2])
    first.data, second.data = first.data.clone(), second.data.clone()
    view, address = first.data, second.data_ptr()
    trainer_for(model, tmp_path)
    view.zero_()
    assert not first.any() and second.data_ptr() != address


@pytest.mark.gpu
def test_the_top_layers_of_an_fp16_model_train_in_fp32(tmp_path, files):
    def run():
        model = loaded(files, dtype=torch.float16).requires_grad_(False)
        model.model.layers[2:].requires_grad_(True)
        return update_of(trainer_for(model, tmp_path, fp16=True, max_steps=1))

    expected = run()
    with small_device():
        assert_near(run(), expected, 1e-3)


@pytest.mark.gpu
def test_residents_make_way_outside_a_step(tmp_path, files):
    with small_device():
        model = trainer_for(loaded(files), tmp_path).model
        before, weight = bytes_away(model.parameters()), model.model.layers[0].mlp.up_proj.weight
        with torch.no_grad():
            results = [weight * factor for factor in range(14)]
        assert bytes_away(model.parameters()) > before
    assert torch.equal(results[1], weight)


@pytest.mark.gpu
def test_a_move_that_runs_out_turns_to_streaming(tmp_path, files, lora_reference, monkeypatch):
    monkeypatch.setattr(streaming, "needs_streaming", lambda *_: False)
    with small_device():
        trainer = trainer_for(with_lora(loaded(files)), tmp_path)
        assert_near(update_of(trainer), lora_reference[0])


@pytest.mark.gpu
def test_a_streamed_model_leaves_other_trainers_alone(tmp_path, files):
    with small_device():
        streamed = trainer_for(loaded(files), tmp_path).model
    other = trainer_for(task("causal")[0], tmp_path, max_steps=1)
    other.train()
    assert streamed_bytes() and not notes_of(other)
    del streamed
