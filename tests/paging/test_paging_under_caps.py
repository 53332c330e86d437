"""Under a real cap that only the weights fit, stock dies and ours gives uncapped stock's update."""

import contextlib
import gc
import resource
import shutil
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, assert_near, long_task, task, weight_update
from gpus import MIB, PLACE, T4_MIB, full_size, room
from leantrainer import _C, LeanConfig
from leantrainer.base import host
from leantrainer.ops.pages import HostSpace
from leantrainer.ops.self_check import failed_self_check
from leantrainer.paging.pager import Pager
from leantrainer.paging.paging import placement_of
from paging.paged_runs import ADAMW, assert_paged, qwen_config
from process_memory import memory_cap, peak_growth, private_bytes

GIB = 2**30
HEADROOM_MIB = 160
LLAMA = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 7,
    "num_attention_heads": 12,
    "vocab_size": 10500,
    "tie_word_embeddings": True,
}


def llama(place):
    """220 MiB of weights. One short draw fills them all, since drawing takes longer than a step."""
    with mock.patch.multiple(torch.Tensor, normal_=mock.DEFAULT, uniform_=mock.DEFAULT):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.dim() == 2:
            noise = torch.randn(100_003, generator=generator) * 0.02
            flat = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()]
            weight.data.copy_(flat.view(weight.shape))
    return model.to(place)


def llama_trainer(cls, folder, place, lean=None, **options):
    tokens = torch.randint(3, 10500, (4, 4), generator=torch.Generator().manual_seed(1))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    options = ADAMW | {"optim": "adamw_torch_fused", "learning_rate": 1e-4} | options
    shape = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2}
    ours = {"lean": lean} if cls is leantrainer.Trainer else {}
    return cls(llama(place), arguments(folder, **shape | options), train_dataset=data, **ours)


def update_error(model, start, expected):
    """Of the update as a whole, relative, with no copy of all the weights."""
    squares = torch.zeros(2, dtype=torch.float64)
    for name, weight in model.named_parameters():
        differences = (weight.detach().cpu() - expected[name], expected[name] - start[name])
        squares += torch.stack([item.norm() for item in differences]) ** 2
    return (squares[0] / squares[1]).sqrt().item()


def train_save_and_resume(folder, place, cap, lean=None, **options):
    folder, stock_class = Path(folder), transformers.Trainer

    class SavesOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 1

    def run(cls, name, context=contextlib.nullcontext, resume=None):
        trainer = llama_trainer(cls, folder / name, place, lean, **options)
        trainer.add_callback(SavesOnce)
        gc.collect()
        with context():
            trainer.train(resume and str(folder / resume / "checkpoint-1"))
        return trainer

    start = dict(llama("cpu").requires_grad_(False).named_parameters())
    assert round(sum(weight.nbytes for weight in start.values()) / MIB) == 220
    expected = run(stock_class, "stock").model.cpu().state_dict()
    with pytest.raises(RuntimeError, match=r"can't allocate memory|out of memory"):
        run(stock_class, "capped", cap)
    for name, cls, context, resume in [
        ("ours", leantrainer.Trainer, cap, None),
        ("we resume", leantrainer.Trainer, cap, "stock"),
        ("stock resumes", stock_class, contextlib.nullcontext, "ours"),
    ]:
        trainer = run(cls, name, context, resume)
        error = update_error(trainer.model, start, expected)
        print(f"{name}: the update is off by {error:.1e}")
        assert error <= 1e-3
        if cls is not stock_class:
            assert_paged(trainer)
        del trainer
    shutil.rmtree(folder)


def on_a_capped_cpu(folder):
    within_a_limit_on_the_cpu(folder)  # in the same process, since a new one takes seconds
    train_save_and_resume(folder, "cpu", lambda: memory_cap(HEADROOM_MIB * MIB))


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_memory_limit_and_220_mib_of_weights_with_160_to_spare(tmp_path):
    print(run_in_child(on_a_capped_cpu, str(tmp_path)))


@pytest.mark.gpu
def test_220_mib_of_weights_with_160_to_spare_in_fp16(tmp_path):
    """Paged or not, a fused head rounds otherwise in fp16, and Adam's first steps magnify that."""
    lean = LeanConfig(fuse_head=False)
    train_save_and_resume(tmp_path, PLACE, lambda: room(HEADROOM_MIB), lean, fp16=True)


def qwen(*shape):
    with torch.device("cuda"):
        return transformers.Qwen2ForCausalLM(qwen_config(*shape))


def counted_on_t4s(folder, monkeypatch, build, ram_gib, rows):
    """Two steps in fp16. The pages are counted and not made. All on the GPUs is real."""
    for gpu in range(torch.cuda.device_count()):
        assert failed_self_check(torch.device("cuda", gpu), "paging", torch.float32) is None
    for name in ("pages_create", "conveyor_send", "conveyor_fetch", "conveyor_prefetch"):
        monkeypatch.setattr(_C, name, lambda *_: None)
    monkeypatch.setattr(_C, "pages_norm", lambda _, squares, factors, result: result.zero_())
    monkeypatch.setattr(host, "available_memory", lambda: ram_gib * GIB)
    counts, allocate, close = {"ram": 0, "disk": 0}, HostSpace.allocate, Pager.close

    def allocate_and_count(space, *args, **kwargs):
        pages = allocate(space, *args, **kwargs)
        spaces.add(space)
        for tier in ("ram", "disk"):
            counts[tier] = max(counts[tier], sum(getattr(item, tier) for item in spaces))
        return pages

    def count_and_close(pager, *args):
        counts["moved"] = sum(queue.sent + queue.fetched for queue in pager.queues.values()) / 2
        close(pager, *args)

    spaces = weakref.WeakSet()  # of paging and of offloaded activations
    monkeypatch.setattr(HostSpace, "allocate", allocate_and_count)
    monkeypatch.setattr(Pager, "close", count_and_close)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1, 1000, (16, 1024))]
    options = {"optim": "adamw_torch_fused", "fp16": True, "max_grad_norm": 1.0, "max_steps": 2}
    args = arguments(folder, per_device_train_batch_size=rows, **options)

    def train():
        trainer = leantrainer.Trainer(build(), args, train_dataset=data)
        assert trainer.train().global_step == 2
        assert len(trainer.optimizer.state) == len(list(trainer.model.parameters()))
        # Each micro-batch at the loss would move all the gradients again.
        recoveries = trainer.lean_report().recoveries
        assert all(item.schedule.rows == args.train_batch_size for item in recoveries)
        print(trainer.lean_report())
        # Without values any gradient passes for narrow, but a sum over parts of the batch is not.
        if any(item.schedule.layer_rows for item in recoveries):
            counts["disk"] += placement_of(trainer.optimizer).saved

    with full_size(T4_MIB):
        counts["gpu"] = peak_growth(train, PLACE)
    print({name: f"{size / GIB:.2f} GiB" for name, size in counts.items()})
    return counts


@pytest.mark.virtual_gpu("it counts, and computes no values")
@pytest.mark.parametrize(
    ("shape", "ram_gib", "disk_gib"),
    [((1536, 8960, 28, 12), 9, 2), ((2048, 11008, 36, 16), 29, 13)],
    ids=["1.5B", "3B"],
)
def test_qwen_on_a_t4(tmp_path, monkeypatch, shape, ram_gib, disk_gib):
    counts = counted_on_t4s(tmp_path, monkeypatch, lambda: qwen(*shape), ram_gib, 8)
    assert 0.7 * ram_gib * GIB < counts["ram"] <= 0.875 * ram_gib * GIB
    assert 0 < counts["disk"] <= disk_gib * GIB


@pytest.mark.large
@pytest.mark.two_gpus
@pytest.mark.virtual_gpu("it counts, and computes no values")
def test_gpt2_xl_on_two_t4s(tmp_path, monkeypatch):
    def build():
        with torch.device("cuda"):
            config = transformers.GPT2Config(n_embd=1600, n_layer=48, n_head=25)
            return transformers.GPT2LMHeadModel(config)

    assert counted_on_t4s(tmp_path, monkeypatch, build, 29, 8)["disk"] == 0


def hungry_trainer(folder, cls, **more):
    model, data = long_task("causal", 32, 64, width=4096)
    rows = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
    return cls(model, arguments(folder, max_steps=1, **rows), train_dataset=data, **more)


@pytest.mark.gpu
def test_memory_limit_holds_on_a_gpu_and_is_lifted_afterwards(tmp_path):
    expected = weight_update(hungry_trainer(tmp_path, transformers.Trainer))
    with room(4096):
        allowed = torch.cuda.get_per_process_memory_fraction()
        limit = torch.cuda.memory_reserved() + 100 * MIB
        ours = hungry_trainer(tmp_path, leantrainer.Trainer, lean=LeanConfig(memory_limit=limit))
        torch.cuda.reset_peak_memory_stats()
        assert_near(weight_update(ours), expected)
        ours.predict(ours.train_dataset)
        assert torch.cuda.max_memory_reserved() <= limit
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(allowed)
    assert ours.lean_report().recoveries


def within_a_limit_on_the_cpu(folder):
    expected = weight_update(hungry_trainer(folder, transformers.Trainer))
    before = resource.getrlimit(resource.RLIMIT_DATA)
    gc.collect()
    lean = LeanConfig(memory_limit=private_bytes() + 100 * MIB)
    ours = hungry_trainer(folder, leantrainer.Trainer, lean=lean)
    assert_near(weight_update(ours), expected)
    assert ours.lean_report().recoveries
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_a_limit_below_the_weights_is_refused(tmp_path):
    model, data = task("causal")
    lean = LeanConfig(memory_limit="1KiB")
    trainer = leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data, lean=lean)
    with pytest.raises(ValueError, match=r"memory_limit is 1\.0 KiB, but this process already"):
        trainer.train()
