"""The work of the stand-in NVRTC: CUDA source in, the path of a shared object out."""

import ctypes
import functools
import re
import tempfile
from pathlib import Path

from cuda_sim import toolchain

PRELUDE = toolchain.STAND_IN_SOURCE / "kernel_prelude.h"
LANGUAGE = ("-x", "c++", "-std=c++17", "-nostdinc")
# ASan's stack checks assume one stack a thread. UBSan still checks indices into local arrays.
SANITIZE = (*toolchain.SANITIZE, "--param=asan-stack=0")
HAS_ASAN = hasattr(ctypes.CDLL(None), "__asan_init")  # run.py preloads it; a benchmark does not
CODE_GENERATION = (*(SANITIZE if HAS_ASAN else ["-O1"]), "-march=native", "-fPIC", "-shared")

INLINE_PTX = re.compile(r'asm\("([\w.]+) %0, %1;"\s*:\s*"=(\w)"\((\w+)\)\s*:\s*"(\w)"\((\w+)\)\);')
PTX_REGISTERS = {
    "cvt.f32.f16": ("f", "h"),
    "cvt.rn.f16.f32": ("h", "f"),
    "ex2.approx.ftz.f32": ("f", "f"),
    "rcp.approx.ftz.f32": ("f", "f"),
}
SHARED_ARRAY = re.compile(r"\b__shared__\s+([^;\[]*?(\w+)\s*(?:\[[^;]*\])?);")
KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\((\w+)\))?\s*(\w+)\(')


def call_for_ptx(match: re.Match) -> str:
    instruction, result_register, result, operand_register, operand = match.groups()
    if PTX_REGISTERS.get(instruction) != (result_register, operand_register):
        raise toolchain.CompileError(f"no stand-in for this inline PTX: {match[0]}")
    return f"{result} = ptx_{instruction.replace('.', '_')}({operand});"


def as_host_code(preprocessed: str) -> str:
    """Rewrites the three things that no macro can. Line numbers stay those of the source."""
    code = INLINE_PTX.sub(call_for_ptx, preprocessed)
    code = SHARED_ARRAY.sub(r"static \1; claim_shared(\2);", code)
    entries = [
        f'extern "C" const KernelEntry entry_{name} = '
        f"describe_kernel<{name}>({name}, {bound or 1024});\n"
        for bound, name in KERNEL.findall(code)
    ]
    return KERNEL.sub(r"static void \2(", code) + "".join(entries)


@functools.cache
def compile_kernels(name: str, source: str, headers: tuple[tuple[str, str], ...]) -> Path:
    """Compiles `source`, which can include nothing but `headers` (name, text)."""
    with tempfile.TemporaryDirectory() as folder:
        for file_name, text in (*headers, (name, source)):
            path = Path(folder, file_name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        arguments = ["-E", *LANGUAGE, "-I.", "-include", PRELUDE, name]
        preprocessed = toolchain.run("g++", *arguments, cwd=folder)
    flags = (*LANGUAGE, "-fpreprocessed", *CODE_GENERATION)
    return toolchain.cached_compile("g++", flags, as_host_code(preprocessed), ".so")
