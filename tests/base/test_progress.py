"""Each long wait shows a bar on standard error, and no short one does."""

import pytest
from transformers.utils import logging

import leantrainer
from experiments import arguments, task
from leantrainer import LeanConfig
from leantrainer.base import progress
from small_configs import llama


@pytest.fixture(autouse=True)
def _bars_on(monkeypatch):
    monkeypatch.setattr(logging, "_tqdm_active", True)


@pytest.fixture
def all_is_long(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "LARGE_FILE", 1)


def wait():
    with progress.waiting("Waiting"), progress.progress("Working", 4) as advance:
        advance(1)


def test_a_short_wait_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 3600)
    wait()
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_long_wait_shows_on_standard_error(capsys, all_is_long):
    wait()
    out, err = capsys.readouterr()
    assert "Waiting [00:" in err and "Working:  25%" in err and not out


def test_transformers_switch_turns_it_off(capsys, all_is_long):
    logging.disable_progress_bar()
    try:
        wait()
    finally:
        logging.enable_progress_bar()
    assert tuple(capsys.readouterr()) == ("", "")


def test_an_estimate(capsys, all_is_long):
    leantrainer.estimate(llama(num_hidden_layers=1), 1, 1024, "16MiB")
    assert "Counting memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"offload_state": True, "host_memory": 0}, "Setting aside"),
        ({"host_memory": 0, "predictions": "logits"}, "Setting aside"),
        ({"predictions": "lazy"}, "Computing lazy predictions"),
    ],
)
def test_files_and_lazy_predictions(tmp_path, capsys, all_is_long, settings, words):
    model, data = task("causal")
    lean = LeanConfig(spill_dir=tmp_path, **settings)
    trainer = leantrainer.Trainer(model, arguments(tmp_path, max_steps=1), None, data, lean=lean)
    if "predictions" in settings:
        trainer.predict(data).predictions.max(-1)
    else:
        trainer.train()
    assert words in capsys.readouterr().err


@pytest.mark.gpu
def test_a_first_compile_but_no_later_use(capsys, all_is_long):
    from leantrainer.ops.devices import torch_cuda_libraries
    from leantrainer.ops.kernel_code import KernelCode

    code = KernelCode(torch_cuda_libraries(), 75, None)
    code.get("labels.cu")
    assert "Compiling the GPU kernels of labels.cu" in capsys.readouterr().err
    code.get("labels.cu")
    assert not capsys.readouterr().err
