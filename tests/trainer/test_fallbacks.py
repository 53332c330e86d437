"""What cannot be made lean runs as stock, and says so."""

import pytest
import torch
import transformers

import leantrainer
from experiments import (
    arguments,
    assert_near,
    assert_same_outputs,
    carries_no_hooks,
    task,
    weight_update,
)
from gpus import PLACE, never_used
from leantrainer import LeanConfig
from leantrainer.cli import main
from leantrainer.compat import evaluation_loop
from leantrainer.ops import devices, self_check
from leantrainer.report import Fallback, LeanReport


def assert_runs_as_stock(tmp_path, cause, **options):
    results = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("causal")
        trainer = cls(model, arguments(tmp_path, **options), train_dataset=data)
        results.append((weight_update(trainer), trainer.predict(data).predictions))
    assert_near(results[1][0], results[0][0])
    assert_same_outputs(results[1][1], results[0][1], 1e-4)
    assert cause in str(trainer.lean_report())
    return trainer.lean_report()


def test_an_unsupported_device(tmp_path, monkeypatch, caplog):
    with pytest.raises(ValueError, match="not mps"):
        devices.device_for(torch.device("mps"))
    monkeypatch.setattr(self_check, "device_for", lambda _: devices.device_for(torch.device("mps")))
    assert not assert_runs_as_stock(tmp_path, "not mps").fused
    assert "not mps" in caplog.text


def test_rocm_is_not_mistaken_for_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(ValueError, match="not ROCm"):
        devices.check_supported(torch.device("cuda", 0))


def test_libraries_that_do_not_load(tmp_path, monkeypatch, caplog):
    def refuse(place):
        raise devices.DeviceLoadError("libnvrtc.so.12 is missing")

    monkeypatch.setattr(self_check, "device_for", refuse)
    monkeypatch.setattr(self_check, "_unopened", {})
    assert not assert_runs_as_stock(tmp_path, "libnvrtc.so.12 is missing").fused
    assert "leantrainer doctor" in caplog.text


class Miscalculating(devices.Device):
    """The CPU backend, checked as a GPU would be, with products that are off by a twentieth."""

    def __init__(self):
        super().__init__(torch.device("cpu"), devices.host_device().backend)

    def gemm(self, left, right, product, accumulate):
        devices.CpuDevice.gemm(left, right, product, accumulate)
        product *= 1.05


def test_a_device_that_miscalculates(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.setitem(devices.opened, torch.device("cpu"), Miscalculating())
    assert not assert_runs_as_stock(tmp_path, "differs from PyTorch's", use_cpu=True).fused
    assert (
        sum("the loss check failed" in line and "doctor" in line for line in caplog.messages) == 1
    )

    input, weight, target = torch.randn(9, 4), torch.randn(300, 4), torch.arange(9)
    expected = torch.nn.functional.cross_entropy(input @ weight.T, target)
    assert_near(leantrainer.linear_cross_entropy(input, weight, target), expected, 1e-6)
    with pytest.raises(ValueError, match="label 300"):
        leantrainer.linear_cross_entropy(input, weight, target + 300)
    assert main(["doctor"]) == 1
    assert "FAILED: the loss" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@never_used()
def test_a_sound_gpu_passes_once_and_leaves_the_rng_alone(monkeypatch, context):
    def random_states():
        return torch.cat([torch.get_rng_state(), torch.cuda.get_rng_state()])

    states = random_states()
    with context(), torch.autocast("cuda"):
        for name in self_check.CHECKS:
            assert self_check.failed_self_check(PLACE, name, torch.float16) is None
    assert torch.equal(random_states(), states)
    monkeypatch.setattr(self_check, "run_check", lambda *_: "it would fail now")
    assert self_check.is_trusted(PLACE, "loss", torch.float16)
    assert not self_check.is_trusted(PLACE, "loss", torch.float32)


@pytest.mark.gpu
@never_used()
def test_the_first_check_may_come_inside_a_checkpointed_block():
    input, weight, target = (
        torch.randn(9, 4, device=PLACE, requires_grad=True),
        torch.randn(300, 4, device=PLACE),
        torch.arange(9, device=PLACE),
    )
    loss = torch.utils.checkpoint.checkpoint(
        leantrainer.linear_cross_entropy, input, weight, target, use_reentrant=False
    )
    expected = torch.nn.functional.cross_entropy(input @ weight.T, target)
    assert_near(*(torch.autograd.grad(value, input)[0] for value in (loss, expected)))


def test_the_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__.split("+")[0] in output and output.count(" ok ") >= 6


def test_a_loop_we_do_not_recognise(tmp_path, monkeypatch, caplog):
    stock_loop = transformers.Trainer.evaluation_loop
    assert evaluation_loop.unrecognised_loop(stock_loop) is None
    monkeypatch.setattr(
        transformers.trainer.EvalLoopContainer, "flush", lambda self: None, raising=False
    )
    assert (
        assert_runs_as_stock(tmp_path, "not one that leantrainer recognises").last_evaluation
        is None
    )
    assert transformers.__version__ in caplog.text

    model, data = task("causal")
    with pytest.raises(RuntimeError, match="'argmax' cannot be given"):
        leantrainer.Trainer(
            model, arguments(tmp_path), lean=LeanConfig(predictions="argmax")
        ).predict(data)


def test_a_loop_that_another_library_replaced(tmp_path, monkeypatch):
    stock_loop = transformers.Trainer.evaluation_loop
    monkeypatch.setattr(
        transformers.Trainer, "evaluation_loop", lambda *a, **k: stock_loop(*a, **k)
    )
    assert assert_runs_as_stock(tmp_path, "has replaced the loop").fused


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("fsdp", ["full_shard"], "FSDP1"),
        ("deepspeed", "zero3.json", "DeepSpeed"),
    ],
)
def test_sharded_heads_are_left_alone(tmp_path, name, value, cause):
    model, _ = task("causal")
    args, callback = arguments(tmp_path), leantrainer.FusedHeadCallback()
    setattr(args, name, value)
    callback.on_train_begin(args, None, None, model=model)
    callback.on_step_begin(args, None, None, model=model)
    assert carries_no_hooks(model)
    assert cause in str(callback.lean_report())


def test_the_report_keeps_text_as_text_in_html():
    report = LeanReport()
    assert str(report) == "Nothing has run yet."
    report.add_fallback(Fallback("<b>head</b>", "a & b"))
    report.add_note("<script>")
    assert "&lt;b&gt;head" in report._repr_html_() and "<script>" not in report._repr_html_()
