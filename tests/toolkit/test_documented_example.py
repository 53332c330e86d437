import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/internals/cuda.md"


def test_the_example_logs_each_kernels_registers(toolkits, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    monkeypatch.syspath_prepend(toolkits[13].root)
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert "registers" in names["log"]
