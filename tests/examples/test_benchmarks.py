"""The harness's own logic, on small shapes. No time is judged."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers

from benchmarks.evaluation.predictions import Prediction
from benchmarks.harness import passes, tables
from benchmarks.harness.counting import Counter
from benchmarks.harness.memory import caching_malloc
from benchmarks.harness.passes import CONTROL, EDITED, OURS, STOCK, TUNED, Case, difference, measure
from benchmarks.harness.report import brief_rows, control_cell, detail_rows
from benchmarks.harness.turns import OUT_OF_MEMORY, Result, Step
from benchmarks.loss import token_losses
from benchmarks.loss.head_cases import Loss
from benchmarks.loss.heads import Head
from benchmarks.loss.token_losses import TokenLoss
from benchmarks.modelled.roofline import Launch, Recorder
from benchmarks.training.architectures import T4_BYTES, Architecture
from benchmarks.training.largest_runs import highest_rung
from benchmarks.training.picture import picture
from benchmarks.training.trainers import FUSED_LOSS, TRL, Training
from benchmarks.training.whole_runs import RUNS, summary

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class MadeUp:
    seconds: float  # or 0 if it does not fit
    figure: float = 1.0


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Measures made-up jobs, whose control is slower by `drift`."""

    def measured(setups, ours, drift=1.0):
        def alternate(jobs, probes, place):
            def steps(name, job):
                seconds = job.seconds * (drift if name == CONTROL else 1)
                values = {"time": seconds, "memory": 1, "counts": (1, 1, 1)}
                return [Step(values[probe], Result([job.figure])) for probe in probes]

            return {x: steps(x, job) if job.seconds else OUT_OF_MEMORY for x, job in jobs.items()}

        monkeypatch.setattr(passes, "alternate", alternate)
        contenders = {STOCK: {"": MadeUp(0)}, TUNED: setups, OURS: {"": ours}}
        return measure(Case("A run", contenders), CPU)

    monkeypatch.setattr(passes, "BUILD", tmp_path)
    return measured


def test_we_are_compared_with_the_fastest_set_up_that_fits(measured):
    case = measured({"large": MadeUp(0), "slow": MadeUp(3), "fast": MadeUp(2)}, MadeUp(4))
    stock, tuned, _, control = detail_rows(case)
    assert stock["Step"] == OUT_OF_MEMORY and case.is_sound
    assert (tuned["Set-up"], tuned["Our speed over theirs"]) == ("fast", "**0.50**")
    assert control["Set-up"] == f"{TUNED} again: within 0.0%"
    (row,) = brief_rows([case])
    cells = [row[title] for title in ("Over stock", "Best peer", "Over it")]
    assert cells == [OUT_OF_MEMORY, "fast", "**0.50**"]


def test_an_edited_script_is_shown_but_is_no_peer(measured):
    case = measured({"tuned": MadeUp(4)}, MadeUp(2))
    case.entries[EDITED] = passes.Entry("edited", seconds=1)
    assert [row["Over it"] for row in brief_rows([case])] == ["2.00", "**0.50**"]


def test_the_summary_hides_no_loss(measured):
    def run(title, ours):
        return replace(measured({"": MadeUp(2)}, MadeUp(ours)), title=title)

    results = {"a-gain": run("A", 1), "a-loss": run("B", 4), "full": run("A headline", 1)}
    assert {title: pair[1] for title, pair in summary(results).items()} == {
        "A headline": 2,
        "B": 0.5,
    }


def test_a_loss_is_drawn_as_long_as_an_equal_gain():
    drawing = ElementTree.fromstring(picture({"a": 1.25, "b": 0.8, "c": "<none>"}, "", ""))
    (start, gain), (left, loss) = (
        (int(bar.get("x")), int(bar.get("width"))) for bar in drawing.findall("{*}rect")[1:]
    )
    assert gain == loss == start - left > 0 and "<none>" in drawing.itertext()


@pytest.mark.parametrize(("drift", "is_named"), [(1.02, False), (1.04, True), (0.96, True)])
def test_a_control_that_is_over_3_percent_off_is_named(measured, drift, is_named):
    assert (
        "did not match" in control_cell(measured({"": MadeUp(2)}, MadeUp(1), drift))
    ) == is_named


@pytest.mark.parametrize("ours", [MadeUp(1, 1.01), MadeUp(1, np.nan), MadeUp(0)])
def test_a_wrong_result_or_none_is_unsound(measured, ours):
    assert not measured({"": MadeUp(2)}, ours).is_sound


def test_the_peers_choice_is_remembered_and_our_result_is_not(measured, tmp_path):
    setups = {"slow": MadeUp(3), "fast": MadeUp(2)}
    measured(setups, MadeUp(1))
    written = list(tmp_path.glob("*/*"))
    for path in written:
        os.utime(path, (0, 0))
    measured(setups, MadeUp(1))
    assert [path for path in written if path.stat().st_mtime] == [passes._file_of(MadeUp(1), CPU)]


def test_a_table_replaces_only_its_own_place(tmp_path, monkeypatch, capsys):
    other = "<!-- table: two -->\nkept\n<!-- end -->\n"
    (tmp_path / "README.md").touch()
    page = tmp_path / "docs/guides/page.md"
    page.parent.mkdir(parents=True)
    page.write_text(f"<!-- table: one -->\nold\n<!-- end -->\n{other}")
    monkeypatch.setattr(tables, "ROOT", tmp_path)
    tables.publish("one", [{"a": r"\1"}])
    assert "old" in page.read_text()
    printed = capsys.readouterr().out
    monkeypatch.setenv(tables.WRITES_DOCS, "1")
    tables.publish("one", [{"a": r"\1"}])
    assert page.read_text() == f"{printed.strip()}\n{other}"


def test_counts_against_sums_done_by_hand():
    inputs, weight = torch.ones(8, 16), torch.ones(16, 32, requires_grad=True)
    with Counter(CPU) as counter:
        loss = (inputs @ weight).exp().sum()
        loss.backward()
        loss.item()
    # The exponential's result, the loss, and the gradient with which backward begins.
    assert counter.counts == (2 * 2 * 8 * 16 * 32, 4 * 8 * 32 + 4 + 4, 1)


def test_launches_against_sums_done_by_hand():
    table, picks = torch.nn.Parameter(torch.ones(100, 16)), torch.arange(8)
    with Recorder(CPU) as recorder:
        rows = table.detach().index_select(0, picks)
        torch._foreach_mul_([rows @ rows.T], 2.0)
        (rows + rows[:1].expand(8, 16)).fill_(1.0)[0, 0].item()
    row = 4 * 16
    assert recorder.launches == [
        Launch("index_select", 8 * 8 + 2 * 8 * row),
        Launch("gemm", 2 * 8 * row + 4 * 64, shape=(8, 8, 16), flops=2 * 8 * 8 * 16),
        Launch("_foreach_mul_", 2 * 4 * 64),
        Launch("add", (8 + 1 + 8) * row),
        Launch("fill_", 8 * row),
    ]
    assert recorder.waits == 1


UNDER_A_CAP = """
import resource, numpy as np, torch
from benchmarks.harness.memory import limited
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
with limited(torch.device("cpu"), 64 << 20, held=8 << 20) as take_peak:
    take_peak()
    before = faults()
    for _ in range(50):
        torch.ones(48 << 20, dtype=torch.uint8)
    print(round(take_peak() / 2**20), round(take_peak() / 2**20), faults() - before)
    np.ones(60 << 20, np.uint8)
"""


@pytest.mark.large
def test_freed_memory_leaves_the_cap_and_comes_back_without_faults(tmp_path):
    environment = os.environ | caching_malloc(tmp_path) | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", UNDER_A_CAP]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    peak, afterwards, faults = map(int, child.stdout.split())
    assert (peak, afterwards) == pytest.approx((56, 8), abs=1) and faults < 1000
    assert "MemoryError" in child.stderr


class EnoughError(Exception):
    pass


@dataclass
class CountingClock:
    """Runs a job in this process, with no cap."""

    folder: str
    steps: int = 3
    place: torch.device = CPU
    taken: int = 0

    def start(self, cap=0, held=0):
        pass

    def tick(self, result):
        self.result, self.taken = result(), self.taken + 1
        if self.taken == self.steps:
            raise EnoughError


def result_of(job, folder, steps=3):
    clock = CountingClock(str(folder), steps)
    with contextlib.suppress(EnoughError):
        job(clock)
    return clock.result


def figures_of(job, folder, steps=3):
    return result_of(job, folder, steps).figures


HEAD = Head(40, 24, 301, kept=0.5, has_bias=True)
PREDICTION = Prediction(Architecture("", "llama", 1, 16, 16, 300, 1, 1), 6, 2, 8)
SCORED = replace(PREDICTION, is_scored=True)


def losses(head, *peers):
    return [Loss(head, *contender) for contender in [("Eager",), (OURS,), *peers]]


@pytest.mark.parametrize(
    "jobs",
    [
        losses(HEAD, ("TRL", {"chunk_size": 64}), ("torch chunked", {"batch_chunk_size": 16})),
        losses(replace(HEAD, softcap=3.0, is_frozen=True), ("Eager, kept rows only",)),
        losses(Head(40, 24, 301, is_multi_label=True)),
        [PREDICTION, replace(PREDICTION, lists=True), replace(PREDICTION, lean="logits")],
        [SCORED, replace(SCORED, lean="logits")],
    ],
)
def test_contenders_compute_the_same_thing(tmp_path, jobs):
    expected, *others = (figures_of(job, tmp_path, 1) for job in jobs)
    assert max(difference(found, expected) for found in others) < 1e-4


@pytest.mark.parametrize("name", [*token_losses.LOSSES, "adapted-head", "DPO"])
def test_each_token_loss_is_fused_and_is_stocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(token_losses, "STUDENT", replace(token_losses.STUDENT, vocabulary=1000))
    monkeypatch.setattr(token_losses, "LENGTH", 16)
    stock, ours = (result_of(TokenLoss(name, is_lean), tmp_path, 2) for is_lean in (False, True))
    assert difference(ours.figures, stock.figures) < 1e-4 and "as stock" not in ours.plan


@pytest.mark.large
def test_a_whole_run_from_the_command_line():
    command = [sys.executable, "-m", "benchmarks", "tiny-classifier", "--steps", "2"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    details, _, brief = printed.partition("<!-- table: fixed-cost -->")
    assert "| BERT, 1 layer |" in brief
    rows = [line.split("|") for line in details.splitlines() if line.startswith("|")][2:]
    assert [row[2].strip() for row in rows] == [STOCK, OURS, CONTROL]
    assert float(rows[1][-2]) < 1e-5


@pytest.mark.parametrize("name", ["padded", "oversized", "lora-chat", "full"])
def test_scaled_weights_keep_their_share_of_the_cap(name):
    def weights(run):
        with torch.device("meta"):
            config = run.architecture.config(max(run.lengths))
            return transformers.AutoModel.from_config(config).num_parameters()

    real, scaled = RUNS[name], RUNS[name].scaled(8)
    assert weights(scaled) / scaled.cap == pytest.approx(weights(real) / T4_BYTES, rel=0.05)


@pytest.mark.parametrize("name", ["padded", "lora-chat", "pairs"])
def test_every_set_up_trains_alike(tmp_path, name):
    run = RUNS[name].scaled(8)
    narrow = replace(run.architecture, layers=1, vocabulary=300)
    run = replace(run, architecture=narrow, batch=2, lengths=run.lengths[:2], cap=0)
    expected = figures_of(Training(run), tmp_path)
    assert len(expected) == 6
    others = [Training(run, STOCK, False, 2, True, True), Training(run, is_lean=True)]
    others += [Training(run, pads_to_longest=True)] * bool(run.padded_length)
    others += [Training(run, FUSED_LOSS)] * (run.task == "language")
    for job in others + [Training(run, TRL, accumulation=2)] * (run.task != "classify"):
        assert difference(figures_of(job, tmp_path), expected) < 1e-4, job


def test_grouping_keeps_the_tokens_of_a_cycle():
    run = RUNS["lora-chat"].scaled(8)
    plain, grouped = (
        [len(row["input_ids"]) for row in run.rows(2 + run.cycle, is_grouped)]
        for is_grouped in (False, True)
    )
    warm_up = 2 * run.batch
    assert grouped == plain[:warm_up] + sorted(plain[warm_up:], reverse=True) != plain


@pytest.mark.parametrize(
    ("outcomes", "cell"),
    [
        ([OUT_OF_MEMORY, []], "1"),
        ([OUT_OF_MEMORY, "KeyError"], "KeyError, at 1"),
        ([OUT_OF_MEMORY, OUT_OF_MEMORY], "none"),
    ],
)
def test_only_a_lack_of_memory_moves_down_a_ladder(outcomes, cell):
    assert highest_rung({"2": 0, "1": 1}, outcomes.__getitem__) == cell
