"""Finds the CUDA libraries that belong to torch's CUDA version."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

OLDEST_CUDA_MAJOR = 12
SYSTEM_TOOLKITS = Path("/usr/local")


class CudaLibraries(NamedTuple):
    """Paths, or sonames left for the dynamic loader to find."""

    driver: str
    cudart: str
    cublas: str
    nvrtc: str
    nvrtc_builtins: str | None


def find_libraries(cuda_major: int) -> CudaLibraries:
    """Prefers the copies already loaded: torch's cuBLAS handle is valid only in its own copy."""
    if cuda_major < OLDEST_CUDA_MAJOR:
        raise RuntimeError(
            f"CUDA {cuda_major} is not supported; "
            f"install a torch built for CUDA {OLDEST_CUDA_MAJOR} or later"
        )
    nvrtc = _find("nvrtc", "cuda_nvrtc", cuda_major)
    return CudaLibraries(
        driver="libcuda.so.1",
        cudart=_find("cudart", "cuda_runtime", cuda_major),
        cublas=_find("cublas", "cublas", cuda_major),
        nvrtc=nvrtc,
        nvrtc_builtins=_builtins_beside(Path(nvrtc), cuda_major),
    )


def fingerprint(libraries: CudaLibraries) -> str:
    """Each file's real name and size. The driver's name holds its version, except under WSL."""
    paths = (os.path.realpath(_loaded_path(name) or name) for name in libraries if name)
    files = (Path(path) for path in paths if os.path.isfile(path))
    return " ".join(f"{file.name}:{file.stat().st_size}" for file in files)


def _find(name: str, wheel_package: str, cuda_major: int) -> str:
    soname = f"lib{name}.so.{cuda_major}"
    if loaded := _loaded_path(soname):
        return loaded
    paths = (directory / soname for directory in _directories(wheel_package, cuda_major))
    # Unlike Path.is_file, this does not raise on a directory that we may not read.
    return next((str(path) for path in paths if os.path.isfile(path)), soname)


def _directories(wheel_package: str, cuda_major: int) -> Iterator[Path]:
    for entry in sys.path:
        packages = Path(entry).absolute()
        yield packages / "nvidia" / f"cu{cuda_major}" / "lib"
        yield packages / "nvidia" / wheel_package / "lib"
        yield packages / "torch" / "lib"
    yield Path(sys.prefix, "lib")
    for variable, folder in ("CONDA_PREFIX", "lib"), ("CUDA_HOME", "lib64"), ("CUDA_PATH", "lib64"):
        if root := os.environ.get(variable):
            yield Path(root, folder).absolute()
    yield SYSTEM_TOOLKITS / "cuda" / "lib64"
    yield from sorted(SYSTEM_TOOLKITS.glob(f"cuda-{cuda_major}*/lib64"), reverse=True)


class _LinkMap(ctypes.Structure):
    """The start of the loader's `struct link_map`."""

    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


_RTLD_DI_LINKMAP = 2


def _loaded_path(soname: str) -> str | None:
    """Asks the loader, since of several loaded copies only it knows which one torch is bound to."""
    try:
        library = ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    link_map = ctypes.POINTER(_LinkMap)()
    handle = ctypes.c_void_p(library._handle)
    if ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)) != 0:
        return soname
    return os.fsdecode(link_map.contents.path)


def _builtins_beside(nvrtc: Path, cuda_major: int) -> str | None:
    if not nvrtc.is_absolute():
        return None
    nvrtc = nvrtc.resolve()
    # A toolkit's NVRTC has its full version in its name. A wheel's has one companion only.
    release = ".".join(nvrtc.name.split(".")[2:4])
    patterns = f"libnvrtc-builtins.so.{release}", f"libnvrtc-builtins.so.{cuda_major}.*"
    paths = (path for pattern in patterns for path in sorted(nvrtc.parent.glob(pattern)))
    return next(map(str, paths), None)
