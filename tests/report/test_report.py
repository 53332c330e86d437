import contextlib
import io
import random
from xml.etree import ElementTree

import pytest

from leantrainer.report import Fallback, Fused, LeanReport, Recovery
from leantrainer.report.history import MOST_SPANS, MemoryHistory, Peak

GIB = 2**30


def report_of(sizes, first_step=1, limit=None):
    report = LeanReport()
    report.memory = MemoryHistory("cuda:0", first_step, limit)
    for size in sizes:
        report.memory.add(Peak(size, True))
    return report


def recovered_report():
    report = report_of([2 * GIB, 5 * GIB, 3 * GIB], first_step=11, limit=6 * GIB)
    report.add_recovery(Recovery(12, True, "a batch of 8 x 512", "micro-batches of 4"))
    report.add_recovery(Recovery(13, False, "a batch of 8 x 512", "micro-batches of 2"))
    return report


def printed(report, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with contextlib.redirect_stdout(stream):
        print(report)
    return stream.buffer.getvalue().decode(encoding)


def test_the_text():
    assert printed(recovered_report(), "utf-8").splitlines() == [
        "Peak memory on cuda:0, measured: 5.0 GiB in step 12 (limit about 6.0 GiB)",
        "   6.0 GiB │▔▔▔▔▔▔▔▔▔▔▔▔▔▔▔▔▔▔ limit",
        "           │      ██████",
        "           │      ██████",
        "   3.0 GiB │      ████████████",
        "           │██████████████████",
        "           │██████████████████",
        "         0 └────────▲────────△",
        "      step  11              13",
        "            ▲ recovery in training  △ recovery in evaluation",
        "",
        "Part                   How        Calls  Detail",
        "step 12                recovered      1  a batch of 8 x 512: micro-batches of 4",
        "evaluation at step 13  recovered      1  a batch of 8 x 512: micro-batches of 2",
    ]


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "cp437"])
def test_an_output_that_cannot_show_blocks(encoding):
    report = recovered_report()
    report.add_note("spill_dir /データ is held in memory")
    text = printed(report, encoding)
    assert "3.0 GiB |      ############" in text and "0 +--------^--------e" in text
    assert r"/\u30c7\u30fc\u30bf is" in text


@pytest.mark.parametrize("columns", [60, 80, 100])
def test_long_text_is_wrapped_and_none_is_lost(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    report = report_of([GIB] * 300, limit=2 * GIB)
    part, reason, site = "base_model." * 12, "a rather long reason " * 9, "/folder" * 20
    report.add_fallback(Fallback(part, reason, call_site=site))
    report.add_recovery(Recovery(300, False, "a batch", "micro-batches of 2"))
    report.add_note("a note that goes on " * 12)
    text = str(report)
    assert max(map(len, text.splitlines())) <= columns
    for given in (part, reason, site, *report.notes):
        assert "".join(given.split()) in "".join(text.split())


def test_users_text_stays_text_in_html():
    text = "</td><script>'\"&amp; $x$"
    report = report_of([GIB])
    report.memory.device = text
    report.fused[Fused(text, text, text)] += 1
    report.add_fallback(Fallback(text, text, text, text))
    report.add_recovery(Recovery(1, True, text, text))
    report.add_note(text)
    page = ElementTree.fromstring(report._repr_html_())
    assert not page.findall(".//script")
    assert "".join(page.itertext()).count(text) == 11
    assert text in page.find("svg").get("aria-label")
    assert "mathjax_ignore" in page.get("class")


def test_the_svg_is_to_scale_and_marks_the_recoveries():
    svg = ElementTree.fromstring(recovered_report()._repr_html_()).find("svg")
    bars = [
        [float(bar.get(name)) for name in ("x", "y", "width", "height")] for bar in svg.iter("rect")
    ]
    per_gib = bars[0][3] / 2
    assert [bar[3] / per_gib for bar in bars] == pytest.approx([2, 5, 3], rel=0.01)

    limit = svg.find("path[@stroke-dasharray]").get("d").split()[1].partition("H")[0]
    assert float(limit) == pytest.approx(bars[1][1] - per_gib, abs=0.2)
    training, evaluation = (float(m.get("d")[1:].split()[0]) for m in svg.findall("path[title]"))
    assert bars[1][0] < training < bars[1][0] + bars[1][2]
    assert evaluation > bars[2][0] + bars[2][2]


@pytest.mark.parametrize("plan", ["sweep", "shared sweep", "stored", "frozen", "row_chunks"])
def test_a_plan_is_put_in_plain_words(plan):
    report = LeanReport()
    report.fused[Fused("lm_head", "cross_entropy", plan)] += 1
    for shown in (str(report), report._repr_html_()):
        assert "cross_entropy, " in shown and plan not in shown


def test_a_distant_limit_is_stated_but_does_not_squash_the_chart():
    headline, top, *_ = printed(report_of([GIB], limit=80 * GIB), "utf-8").splitlines()
    assert "limit about 80.0 GiB" in headline
    assert top == "   1.0 GiB │██████"


def test_sampled_steps_are_called_lower_bounds():
    report = report_of([GIB])
    assert "lower bound" not in str(report) + report._repr_html_()
    report.memory.add(Peak(2 * GIB, False))
    for shown in (str(report), report._repr_html_()):
        assert "lower bound" in shown and "at least 2.0 GiB" in shown


def test_a_million_steps_keep_their_peaks_in_bounded_space():
    spikes = {1: 5 * GIB, 333_333: 9 * GIB, 1_000_000: 7 * GIB}
    report = report_of(spikes.get(step, GIB) for step in range(1, 1_000_001))
    memory = report.memory
    assert len(memory.peaks) <= MOST_SPANS
    assert "9.0 GiB in step 333333" in memory.headline()
    tall = {index: bar.size for index, bar in enumerate(memory.bars(60)) if bar.size != GIB}
    assert tall == {0: 5 * GIB, 19: 9 * GIB, 59: 7 * GIB}
    assert len(report._repr_html_()) < 30_000


@pytest.mark.parametrize("steps", [1, 2, 61, 62, 63, 1023, 1024, 1025, 2049, 5000])
def test_each_bar_is_the_highest_of_its_steps(steps):
    sizes = random.Random(steps).sample(range(1, GIB), steps)
    memory = report_of(sizes, first_step=7).memory
    bars = memory.bars(62)
    expected = [0] * min(steps, 62)
    for step, size in enumerate(sizes, start=7):
        bar = memory.bar_of(step, len(bars))
        expected[bar] = max(expected[bar], size)
    assert [bar.size for bar in bars] == expected and all(expected)
