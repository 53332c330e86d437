"""Runs the Colab notebook's own cells: in a real kernel on a CPU, and on a GPU that runs out."""

import functools
import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import nbclient
import nbformat
import pytest
import torch
import transformers
from IPython.core.inputtransformer2 import TransformerManager

import leantrainer
from benchmarks.modelled.capacity import RAM, CountedHost
from experiments import assert_all_fused, assert_near
from gpus import MIB, PLACE, T4_MIB, full_size, never_used, plugs_for_gaps, room
from leantrainer.evaluation import storage
from leantrainer.ops.self_check import CHECKS, failed_self_check
from streaming.streamed_runs import notes_of, trained

NOTEBOOK = Path(__file__).parents[2] / "examples/colab_t4.ipynb"
SMALL, LARGE = "Qwen/Qwen2.5-0.5B", "Qwen/Qwen3-4B-Base"
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
SIZES += ("num_attention_heads", "num_key_value_heads")
REAL_SIZES = {SMALL: (151936, 896, 4864, 24, 14, 2), LARGE: (151936, 2560, 9728, 36, 32, 8)}
MINIATURES = {SMALL: (1024, 16, 3072, 2, 2, 1), LARGE: (1024, 128, 2000, 8, 2, 1)}
DEFINITIONS = ("helpers", "attempt", "evaluation", "training", "large", "timing", "comparison")
TABLE_ROW = re.compile(r"^(\d) +(\D+?) +(\d+) +([\d.]+) +(\S+)$", re.MULTILINE)
FP16_TOLERANCE = 5e-3
CONTENDERS = ["stock", "leantrainer", "stock (control)"]

# It follows the notebook's definitions, and takes the GPU out of them.
WITHOUT_A_GPU = """
STEPS, FP16 = 2, False
tokens %= 1024
eval_rows = train_rows = [{"input_ids": row, "labels": row} for row in tokens[:256].view(32, 8)]
load_on = load
load = lambda name, device_map=None: load_on(name, "cpu")
torch.cuda.synchronize = torch.cuda.reset_peak_memory_stats = lambda: None
torch._C._cuda_clearCublasWorkspaces = lambda: None
gc.freeze()
gc.enable()
"""


def model_of(name, sizes):
    family = transformers.Qwen2Config if name == SMALL else transformers.Qwen3Config
    config = family(**dict(zip(SIZES, sizes[name], strict=True)), tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_without_values(model, folder):
    """Each weight is a hole in a file of its own. Loading maps it, and reads nothing."""
    model.config.save_pretrained(folder)
    files = {}
    for name, weight in model.named_parameters():
        size, files[name] = weight.nbytes, f"{name}.safetensors"
        entry = {"dtype": "F32", "shape": weight.shape, "data_offsets": [0, size]}
        header = json.dumps({name: entry, "__metadata__": {"format": "pt"}}).encode().ljust(248)
        with (folder / files[name]).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + size)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.fixture(scope="module")
def miniatures(tmp_path_factory):
    """The models' names are folders in it. GPT-2's tokenizer stands in for Qwen's."""
    folder = tmp_path_factory.mktemp("models")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(folder / SMALL)
    torch.manual_seed(0)
    for name in MINIATURES:
        model_of(name, MINIATURES).save_pretrained(folder / name)
    return folder


@pytest.fixture
def real_sizes(miniatures, tmp_path):
    folder = tmp_path / "models"
    shutil.copytree(miniatures, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for name in REAL_SIZES:
        with torch.device("meta"):
            save_without_values(model_of(name, REAL_SIZES), folder / name)
    return folder


class Cells:
    """Runs cells by their ids in this process. What they ask of IPython goes to `shell`."""

    def __init__(self):
        self._sources = {cell.id: cell.source for cell in nbformat.read(NOTEBOOK, 4).cells}
        self.shell = mock.Mock()
        self.names = {"get_ipython": lambda: self.shell}

    def run(self, *ids, **changes):
        self.names |= changes
        for name in ids:
            exec(TransformerManager().transform_cell(self._sources[name]), self.names)


class Outcome(NamedTuple):
    """It holds nothing of the trainer's, which must be free to go."""

    values: torch.Tensor  # an evaluation's loss and accuracy, or the change in the trained weights
    notes: str = ""
    plans: str = ""


def recording(trainer_class, outcomes, has_values=True):
    def record(trainer, values):
        if trainer_class is transformers.Trainer:
            outcomes.append(Outcome(values))
            return
        assert_all_fused(trainer)
        plans = " ".join(recovery.plan for recovery in trainer.lean_report().recoveries)
        outcomes.append(Outcome(values, notes_of(trainer), plans))

    weights = trained if has_values else lambda _: torch.zeros(())

    class Recording(trainer_class):
        def evaluate(self, *args):
            scores = super().evaluate(*args)
            record(self, torch.tensor([scores["eval_loss"], scores["eval_accuracy"]]))
            return scores

        def train(self):
            before = weights(self.model)
            result = super().train()
            record(self, weights(self.model) - before)
            return result

    return Recording


def stock_fails_and_ours_finishes(cells, part, capsys, has_values=True):
    """Returns our outcome. Neither run may leave anything on the GPU."""
    outcomes, before = [], torch.cuda.memory_reserved()
    capsys.readouterr()
    cells.run(f"stock-{part}")
    assert "It ran out of memory.\nCUDA out of memory" in capsys.readouterr().out
    assert torch.cuda.memory_reserved() <= before
    ours = recording(leantrainer.Trainer, outcomes, has_values)
    with mock.patch.object(leantrainer, "Trainer", ours):
        cells.run(f"lean-{part}")
    assert "It finished" in capsys.readouterr().out
    assert torch.cuda.memory_reserved() <= before + 2 * MIB
    return outcomes[0]


def shown(cell, kind="text/plain"):
    texts = (output.get("text") or output.get("data", {}).get(kind, "") for output in cell.outputs)
    return "".join(texts).replace("\r\n", "\n")


def test_it_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_nothing_is_installed_until_the_url_is_set():
    cells = Cells()
    with pytest.raises(ValueError, match="Set GIT_URL at the top of this cell"):
        cells.run("install")
    assert not cells.shell.mock_calls


@pytest.mark.large
@pytest.mark.cpu_only("a kernel of its own would not share the GPU's cap")
def test_every_cell_runs_in_a_real_kernel(miniatures, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    stand_ins = nbformat.v4.new_code_cell(WITHOUT_A_GPU)
    notebook.cells.insert(notebook.cells.index(cells["attempt"]), stand_ins)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import gc; gc.disable()"))  # for speed

    nbclient.execute(notebook, cwd=str(miniatures), timeout=600, allow_errors=True)

    outputs = ((cell.id, output) for cell in notebook.cells for output in cell.get("outputs", ()))
    errors = {name: output.evalue for name, output in outputs if output.output_type == "error"}
    assert list(errors) == ["install", "imports"], errors
    assert errors["imports"].startswith("There is no GPU. Choose Runtime")
    for part in ("evaluation", "training", "large"):
        result = re.search("It finished.*", shown(cells[f"stock-{part}"]))[0]
        assert result in shown(cells[f"lean-{part}"])
    assert "<svg" in shown(cells["lean-training"], "text/html")
    report = shown(cells["bug-report"])
    assert report.startswith("```text\nPython 3.") and report.endswith("\n```\n")
    assert " ok (" in report and "FAILED" not in report
    rows = TABLE_ROW.findall(report.partition("mean loss\n")[2])
    assert [row[1] for row in rows] == 2 * CONTENDERS
    assert [float(row[4]) for row in rows] == pytest.approx(6 * [float(rows[0][4])], abs=2e-4)


@pytest.mark.gpu
def test_the_miniature_equals_uncapped_stock(miniatures, monkeypatch, capsys):
    monkeypatch.chdir(miniatures)
    cells, expected = Cells(), []
    cells.run("imports", "settings")
    cells.run("data", *DEFINITIONS, LENGTH=48, STEPS=2, display=lambda _: None)
    names, stock = cells.names, recording(transformers.Trainer, expected)
    names["tokens"] %= 1024
    # AdamW's first steps keep only the sign of each gradient, which rounding can turn.
    arguments = names["arguments"]
    names["arguments"] = lambda size, **_: arguments(size, optim="sgd", learning_rate=1.0)
    for check in CHECKS:  # they take more than the room below
        dtype = torch.float32 if check == "paging" else torch.float16
        assert failed_self_check(PLACE, check, dtype) is None
    names["plugs"] = plugs_for_gaps()

    names["evaluate"](stock)
    with room(24), mock.patch.object(storage, "room_for_array", lambda *_: 4 * MIB):
        found = stock_fails_and_ours_finishes(cells, "evaluation", capsys)
    assert "kept as the head's input" in found.notes
    torch.testing.assert_close(found.values, expected[-1].values, rtol=FP16_TOLERANCE, atol=0)

    names["train"](stock)
    with room(32):
        found = stock_fails_and_ours_finishes(cells, "training", capsys)
    assert_near(found.values, expected[-1].values, FP16_TOLERANCE)

    names["train_rows"] = [{key: x[:6] for key, x in row.items()} for row in names["train_rows"]]
    names["train_adapters"](stock, "cuda")
    loader = transformers.AutoModelForCausalLM
    # device_map="auto" does not see a cap.
    capped = functools.partial(loader.from_pretrained, max_memory={0: 12 * MIB, "cpu": "1GiB"})
    with room(24), mock.patch.object(loader, "from_pretrained", capped):
        found = stock_fails_and_ours_finishes(cells, "large", capsys)
    assert "from RAM" in found.notes and "drawn again" not in found.notes
    assert_near(found.values, expected[-1].values, FP16_TOLERANCE)


@pytest.mark.virtual_gpu("its weights are left without values")
def test_at_full_size_stock_fails_on_a_t4_and_ours_finishes(real_sizes, monkeypatch, capsys):
    monkeypatch.chdir(real_sizes)
    cells, colab = Cells(), CountedHost(RAM["Colab"])
    cells.run("imports", "settings", "data")
    cells.run(*DEFINITIONS, STEPS=2, display=lambda _: None)
    run = functools.partial(stock_fails_and_ours_finishes, cells, capsys=capsys, has_values=False)
    with full_size(T4_MIB), never_used():
        assert failed_self_check(PLACE, "paging", torch.float32) is None  # it needs real pages
        with colab.standing_in():
            assert "would take 28.0 GiB" in run("evaluation").notes
            run("training")
            assert colab.most_ram == 0
            assert "from RAM. " in run("large").notes
            assert colab.most_disk == 0
        _, peak_gib, _ = cells.names["timed_run"](transformers.Trainer)
    assert peak_gib < 0.9 * T4_MIB / 1024  # the comparison needs stock to fit
