"""Every kernel through the real compiler, by the code that compiles it for a card."""

import functools
import re
import subprocess

import pytest

from leantrainer import _C
from toolkit.wheels import CSRC

ARCHS = {12: [60, 75], 13: [75, 80, 86, 89, 90, 100, 120]}
FUTURE_ARCH = 990
FILES = sorted(path.name for path in (CSRC / "cuda/kernels").glob("*.cu"))
KERNELS = re.findall(r"  X\((\w+), (\w+), (\w+)\)", (CSRC / "kernels/args.h").read_text())
ONE_VALUE_A_ROW = {"select_rows", "finish_loss", "gradient_gain", "page_norm", "token_gain"}
WRITE_NO_ROWS = {"top_k", "fold_pair", "pick_tokens"}
READ_ONLY_FP32 = {"sum_rows"}


@pytest.fixture(autouse=True)
def no_compile_cache(monkeypatch):
    """Where there is a driver, NVRTC may answer from its cache, with an empty log."""
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")


@functools.cache
def compiled(toolkit, file, arch):
    return _C.compile_kernel(toolkit.nvrtc, toolkit.nvrtc_builtins, file, arch)


def kernel_ptx(toolkit, name, file):
    ptx = compiled(toolkit, f"{file}.cu", FUTURE_ARCH)[0].decode()
    (body,) = [part for part in ptx.split(".entry ") if part.startswith(f"{name}_kernel(")]
    return body


def test_the_kernel_table_covers_every_file():
    assert sorted({f"{file}.cu" for _, _, file in KERNELS}) == FILES


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize(("major", "arch"), [(m, arch) for m in ARCHS for arch in ARCHS[m]])
def test_kernels_compile_cleanly_and_stay_in_registers(toolkits, major, arch, file):
    code, log = compiled(toolkits[major], file, arch)
    assert code.startswith(b"\x7fELF")
    assert not re.search(r"warning(?!: Architectures prior)", log), log

    entries = re.findall(rf"Compiling entry function '(\w+)_kernel' for 'sm_{arch}'", log)
    assert sorted(entries) == sorted(name for name, _, home in KERNELS if f"{home}.cu" == file)
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert len(usage) >= len(entries)
    assert set(usage) == {("0", "0", "0")}, log


@pytest.mark.parametrize(
    ("name", "file"), [(name, file) for name, _, file in KERNELS if name not in ONE_VALUE_A_ROW]
)
def test_rows_move_sixteen_bytes_at_a_time(toolkit, name, file):
    ptx = kernel_ptx(toolkit, name, file)
    vector = r"\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bu]64)"
    # One load for eight halves, two for eight floats.
    assert len(re.findall(f"ld{vector}", ptx)) >= (2 if name in READ_ONLY_FP32 else 3)
    if name not in WRITE_NO_ROWS:
        assert len(re.findall(f"st{vector}", ptx)) >= 2


def test_host_and_card_agree_on_argument_sizes(toolkit):
    checks = ['#include "kernels/args.h"']
    for name, arguments, file in KERNELS:
        (size,) = re.findall(r"\.b8 \w+_param_0\[(\d+)\]", kernel_ptx(toolkit, name, file))
        checks.append(f'_Static_assert(sizeof({arguments}) == {size}, "{name}");')
    command = ["cc", "-fsyntax-only", "-xc", f"-I{CSRC}", "-"]
    result = subprocess.run(command, input="\n".join(checks), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("major", "arch", "base"), [(12, FUTURE_ARCH, 120), (13, FUTURE_ARCH, 121), (12, 103, 100)]
)
def test_a_card_that_nvrtc_does_not_know_gets_ptx(toolkits, major, arch, base):
    code, _ = compiled(toolkits[major], "convert.cu", arch)
    assert f".target sm_{base}\n".encode() in code
    assert code.endswith(b"\0")


def test_a_card_too_old_is_refused(toolkits):
    with pytest.raises(RuntimeError, match=r"sm_60\) is too old for NVRTC 13\.0.*sm_75"):
        compiled(toolkits[13], "convert.cu", 60)


def test_an_unknown_file_is_refused(toolkit):
    with pytest.raises(ValueError, match=r"missing\.cu"):
        compiled(toolkit, "missing.cu", 75)


def test_headers_in_the_working_directory_are_ignored(toolkit, tmp_path, monkeypatch):
    for name in "kernel.cuh", "common.h", "kernels/args.h":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("#error the user's own file\n")
    monkeypatch.chdir(tmp_path)
    code, _ = _C.compile_kernel(toolkit.nvrtc, toolkit.nvrtc_builtins, "convert.cu", 75)
    assert code == compiled(toolkit, "convert.cu", 75)[0]


def test_a_wrong_library_is_named(toolkit, tmp_path):
    with pytest.raises(RuntimeError, match=r"cannot load .*absent\.so"):
        _C.compile_kernel(str(tmp_path / "absent.so"), None, "convert.cu", 75)
    with pytest.raises(RuntimeError, match=r"libcudart.* has no function nvrtc"):
        _C.compile_kernel(toolkit.cudart, None, "convert.cu", 75)
    with pytest.raises(RuntimeError, match=r"libcudart.* has no function cuInit"):
        _C.cuda_backend(0, toolkit.cudart, toolkit.cudart, toolkit.cublas)
