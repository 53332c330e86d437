import dataclasses
import functools
import inspect
import io
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from experiments import (
    arguments,
    assert_near,
    assert_same_outputs,
    flat_weights,
    task,
    weight_update,
)
from leantrainer.cli import main
from leantrainer.launch import command

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = ROOT / "docs/reference/api.md"
EXAMPLE = r"```python\n(.*?)```"
# tests/toolkit runs the first page's example, and the others have tests of their own below.
SPECIAL_PAGES = {"cuda", "large-models", "unedited-scripts"}


def found_in_pages(pattern):
    found = [
        pytest.param(page, text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(
            re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)
        )
    ]
    assert found, f"no page has {pattern}"
    return found


def example_in(guide):
    (code,) = re.findall(EXAMPLE, (ROOT / f"docs/guides/{guide}.md").read_text(), re.DOTALL)
    return code


def stock_twin(folder, trainer):
    """Stock's trainer with the example's own loss, after the same training."""
    model, data = task("causal")
    own = {"compute_loss": type(trainer).compute_loss}
    stock = object.__new__(type("Twin", (transformers.Trainer,), own))  # past any `patch()`
    stock.__init__(model, arguments(folder), train_dataset=data)
    assert not hasattr(stock, "lean_report")
    return stock, weight_update(stock)


def check_the_loss(names):
    hidden, weight = (
        names[name].detach().double().requires_grad_() for name in ("hidden", "weight")
    )
    logits = 30 * torch.tanh(hidden @ weight.T / 30)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), names["labels"].flatten()).backward()
    assert_near(names["weight"].grad, weight.grad)


def check_the_run(folder, names, update, printed):
    trainer = names.get("trainer") or names["stock"]
    stock, expected = stock_twin(folder, trainer)
    assert_near(update, expected)
    reporters = [trainer, *trainer.callback_handler.callbacks]
    reports = [each.lean_report() for each in reporters if hasattr(each, "lean_report")]
    assert reports
    assert all(report.fused and not report.fallbacks for report in reports)
    result = stock.predict(names["data"])
    classes = result.predictions.argmax(-1)
    if "logits" in names:
        assert_same_outputs(names["logits"], result.predictions, 1e-4)
    if "classes" in names:
        assert_same_outputs(names["classes"], classes)
    if "next_token_accuracy" in names:
        assert float(printed.split()[-1]) == names["next_token_accuracy"](result)["accuracy"]
    if "accuracy" in names:
        score = names["accuracy"](result._replace(predictions=classes))["accuracy"]
        assert float(printed.split()[-1]) == score


def check_the_example(folder, code):
    model, data = task("causal")
    args, before, output = arguments(folder), flat_weights(model), io.StringIO()
    names = {"model": model, "args": args, "data": data}
    names["print"] = functools.partial(print, file=output)
    exec(code, names)
    printed = output.getvalue()
    assert bool(printed.strip()) == ("print(" in code)
    if "weight" in names:
        check_the_loss(names)
    elif "needs" in names:
        assert names["needs"].lean.fits
        weights = sum(weight.nbytes for weight in model.parameters())
        assert min(names["needs"].lean_bytes, names["needs"].stock_bytes) > weights
    else:
        check_the_run(folder, names, flat_weights(model) - before, printed)
        if "print(trainer.lean_report())" in code:
            assert re.search(r"lm_head +fused", printed)


@pytest.mark.parametrize(
    ("page", "code"),
    [item for item in found_in_pages(EXAMPLE) if item.values[0].stem not in SPECIAL_PAGES],
)
def test_each_example_does_its_job(tmp_path, page, code):
    check_the_example(tmp_path, code)


@pytest.mark.two_gpus
def test_the_example_for_several_gpus_runs_on_two(tmp_path):
    check_the_example(tmp_path, example_in("several-gpus"))


def check_the_patch():
    with tempfile.TemporaryDirectory() as folder:
        check_the_example(folder, example_in("unedited-scripts"))


@pytest.mark.cpu_only("the child sees no GPU")
def test_the_example_of_a_patch_does_its_job():
    run_in_child(check_the_patch)  # since there is no way to undo it


def test_the_example_of_a_large_model_trains_as_stock_does(tmp_path):
    pytest.importorskip("peft")
    model, data = task("causal")
    model.save_pretrained(tmp_path / "model")

    def adapters_after(code):
        names = {"name": tmp_path / "model", "args": arguments(tmp_path), "data": data}
        torch.manual_seed(0)
        exec(code, names)
        weights = names["model"].named_parameters()
        return torch.cat([weight.detach().flatten() for name, weight in weights if "_B" in name])

    code = example_in("large-models")
    as_stock = code.replace("from leantrainer", "from transformers")
    assert as_stock != code
    assert_near(adapters_after(code), adapters_after(as_stock))  # lora_B starts at zero


@pytest.mark.parametrize(("page", "line"), found_in_pages(r"^leantrainer (estimate [^\n#]*)"))
def test_each_estimate_prints_what_its_page_shows(capsys, page, line):
    assert main(shlex.split(line)) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^Peak in one pass +[\d.,]+ [KMG]iB", printed, re.MULTILINE)
    assert f"\n{printed}```" in page.read_text()


@pytest.mark.parametrize(("page", "line"), found_in_pages(r"^leantrainer (run [^\n#]*)"))
def test_each_run_command_is_understood(tmp_path, monkeypatch, page, line):
    """tests/trainer/test_run_command.py follows such commands into their processes."""
    for name in ("train.py", "trl", "torchrun", "python"):
        (tmp_path / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(command, "become", lambda *started: sys.exit(started))
    with pytest.raises(SystemExit) as ending:
        main(shlex.split(line))
    (_, *words), config = ending.value.code
    assert words and line.strip().endswith(shlex.join(words))
    assert (config != leantrainer.LeanConfig()) == line.startswith("run --")


def test_the_reference_has_each_public_name_setting_and_argument():
    settings = [field.name for field in dataclasses.fields(leantrainer.LeanConfig)]
    functions = (leantrainer.estimate, leantrainer.linear_cross_entropy)
    keywords = [name for each in functions for name in list(inspect.signature(each).parameters)[1:]]
    documented = re.findall(r"\w+", API.read_text())
    assert {*leantrainer.__all__, *settings, *keywords} - {*documented} == set()


@pytest.mark.parametrize(("page", "link"), found_in_pages(r"\]\((?!http)([^)]+)\)"))
def test_each_link_leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_each_make_target_and_script_exists():
    text = "".join(page.read_text() for page in PAGES)
    targets = set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE))
    assert targets <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    scripts = re.findall(r"\b(?:benchmarks|examples|tests)/[\w/]+\.py", text)
    assert [script for script in scripts if not (ROOT / script).exists()] == []
