"""Executes the Colab notebook under real memory caps: in a real kernel on a CPU, and on a GPU."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import transformers

from experiments import assert_all_fused, assert_near
from gpus import PLACE, T4_MIB, full_size, never_used, through_the_pinned_ring
from leantrainer import _C
from leantrainer.base import host
from leantrainer.ops.self_check import failed_self_check
from leantrainer.paging import paging
from process_memory import NO_LIBRARY_CACHES

NOTEBOOK = Path(__file__).parents[2] / "examples/colab_t4.ipynb"
MEASURE = "print(psutil.Process().memory_info().data)"


@pytest.fixture(autouse=True)
def _qwen_without_a_download(tmp_path):
    """A folder of the model's name, with its sizes and GPT-2's smaller tokenizer."""
    folder = tmp_path / "Qwen/Qwen2.5-1.5B"
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ).save_pretrained(folder)


def shown(cell, kind="text/plain"):
    return "".join(
        output.get("text") or output.get("data", {}).get(kind, "") for output in cell.outputs
    )


def test_it_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.large
@pytest.mark.cpu_only("it is the notebook's way without a GPU")
def test_stock_fails_and_ours_finishes(tmp_path, monkeypatch):
    for name, value in (NO_LIBRARY_CACHES | {"IPYTHONDIR": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    before, after = (nbformat.v4.new_code_cell(MEASURE) for _ in range(2))
    stock = notebook.cells.index(cells["stock"])
    # The import is made early, so that the two figures differ only by what the failure left.
    before.source = f"from transformers import Trainer\n{MEASURE}"
    notebook.cells[stock : stock + 1] = [before, cells["stock"], after]

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    assert not cells["install"].outputs
    assert "(2, 128, 50257) logits" in shown(cells["predict"])
    assert re.search(r"Fits +no +yes", shown(cells["estimate"]))
    assert "to RAM and" in " ".join(shown(cells["estimate"]).split())
    assert "can't allocate memory" in shown(cells["stock"])
    assert int(shown(after)) - int(shown(before)) < 100 * 2**20
    lean = shown(cells["lean"])
    assert (
        "Memory ran out in step 1, on a batch of 16 x 128. Going on with micro-batches of" in lean
    )
    losses = re.search(r"Finished 4 steps. The evaluation loss went from (\S+) to (\S+)\.", lean)
    assert float(losses[2]) < float(losses[1])
    report = shown(cells["report"], "text/html")
    assert report.count("<rect") == 4 and "<title>step 1: micro-batches of" in report
    assert "against stock: a step on a batch of 16 x 128" in report
    assert ">fused<" in report and ">stock<" not in report
    assert re.fullmatch(r"\{2: [\d.]+, 4: [\d.]+\}", shown(cells["logs"]))


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Runs cells by their ids in this process, and returns their variables."""
    monkeypatch.chdir(tmp_path)
    cells, names = {cell.id: cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells}, {}

    def run(*ids, **changes):
        names.update(changes)
        for name in ids:
            exec(cells[name].source, names)
        return names

    yield run
    names.clear()


@pytest.mark.gpu
@pytest.mark.parametrize(("fp16", "tolerance"), [(False, 1e-4), (True, 5e-3)])
def test_the_miniature_on_a_gpu_equals_uncapped_stock(run_cells, capsys, fp16, tolerance):
    run_cells("settings")
    names = run_cells("experiment", FULL_SIZE=False, FP16=fp16)
    # The simulator is slow over a whole vocabulary.
    names["tokens"] %= 512
    names["config"].update({"vocab_size": 512, "intermediate_size": 1536})
    stock = names["build"](transformers.Trainer)
    stock.train()
    expected_loss = stock.evaluate()["eval_loss"]
    expected = torch.from_numpy(stock.predict(stock.eval_dataset[:2]).predictions)

    with never_used():
        run_cells("cap")
        run_cells("stock", "lean", "predict", HEADROOM=48 * 2**20)
        with through_the_pinned_ring():
            run_cells("predict")

    assert "Stock ran out of memory:\nCUDA out of memory" in capsys.readouterr().out
    lean, logits = names["trainer"], torch.from_numpy(names["logits"])
    print(f"the logits differ by {(logits - expected).norm() / expected.norm():.1e}")
    assert (lean.model.device.type, lean.args.fp16) == ("cuda", fp16)
    assert "micro-batches" in lean.lean_report().recoveries[0].plan
    assert_all_fused(lean)
    assert names["after"] < names["before"]
    assert names["after"] == pytest.approx(expected_loss, rel=tolerance)
    assert_near(logits, expected, tolerance)


@pytest.mark.virtual_gpu("its weights are left without values")
def test_at_full_size_stock_fails_on_a_t4_and_ours_finishes(run_cells, monkeypatch, capsys):
    def without_weights(name, config, dtype, device_map):
        with torch.device("cuda", device_map):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    # The pages are counted and not made. The rings and all else on the GPU are real.
    assert failed_self_check(PLACE, "paging", torch.float32) is None
    monkeypatch.setattr(paging, "failed_self_check", lambda *_: None)
    monkeypatch.setattr("leantrainer.ops.activation_store.failed_self_check", lambda *_: None)
    for name in ("pages_create", "conveyor_send", "conveyor_fetch", "conveyor_prefetch"):
        monkeypatch.setattr(_C, name, lambda *_: None)
    monkeypatch.setattr(_C, "pages_norm", lambda _, squares, factors, result: result.zero_())
    monkeypatch.setattr(host, "available_memory", lambda: 9 * 2**30)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", without_weights)
    with full_size(T4_MIB), never_used():
        run_cells("settings")
        run_cells("experiment")
        names = run_cells("cap", "stock", "lean", "predict", STEPS=2)
    output = capsys.readouterr().out
    assert "Stock ran out of memory:\nCUDA out of memory" in output
    assert "Finished 2 steps" in output and "(2, 1024, 151936) logits" in output
    print(*names["trainer"].lean_report().recoveries)
    assert paging.placement_of(names["trainer"].optimizer).disk > 0
    assert_all_fused(names["trainer"])
