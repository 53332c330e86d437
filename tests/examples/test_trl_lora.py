"""The TRL example reads a user's file, and makes its three runs under a real cap."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from small_configs import llama

EXAMPLE = Path(__file__).parents[2] / "examples/trl_lora.py"
pytestmark = pytest.mark.cpu_only("on a GPU, TRL launches Triton kernels")


@pytest.fixture
def read_texts(monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return importlib.import_module(EXAMPLE.stem).read_texts


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "\ufeffOne, two\r\nthree", ["One, two\nthree"]),
        (
            "a.CSV",
            '\ufefftext,id\r\n"One, ""two""\nthree",1\r\n\r\nNA,2',
            ['One, "two"\nthree', "NA"],
        ),
    ],
)
def test_a_file_is_read_as_it_was_saved(tmp_path, read_texts, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name, "text") == texts


def test_another_column_and_delimiter(tmp_path, read_texts):
    (tmp_path / "a.csv").write_text("id;Frage\n1;Eins, zwei\n")
    assert read_texts(tmp_path / "a.csv", "Frage", ";") == ["Eins, zwei"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"text;id\nOne;1\n", r"it has \['text;id'\]"),
        (b"", "must name a column 'text'"),
        (b"text,id\nOne,1\nTwo, three,2\n", "line 3"),
        (b"id,text\n1\n", "line 2"),
        (b"text\nna\xefve\n", "utf-8"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, read_texts, content, cause):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_texts(tmp_path / "a.csv", "text")


@pytest.mark.large
def test_trl_alone_dies_and_ours_has_its_uncapped_losses(tmp_path):
    pytest.importorskip("trl")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path)
    config = llama(vocab_size=len(tokenizer), hidden_size=16, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    command = [sys.executable, EXAMPLE, "--model", tmp_path, "--steps", "2", "--cap", "200MiB"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Died in step 1" in run.stdout and "with the same losses" in run.stdout
    assert "stock way" not in run.stderr
