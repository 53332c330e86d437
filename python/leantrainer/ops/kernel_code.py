"""Machine code for a GPU's kernels: compiled a file at a time, and kept on disk."""

import contextlib
import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from leantrainer import _C
from leantrainer.base.progress import waiting
from leantrainer.ops.cuda_libraries import CudaLibraries

logger = logging.getLogger(__name__)

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """None if the user has turned CUDA's own cache off, or has no home."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.environ.get("CUDA_CACHE_DISABLE") == "1" or not os.path.isabs(root):
        return None
    return Path(root, "leantrainer", "kernels")


def in_background(work: Callable[..., object], *args: object) -> None:
    """For work done ahead of need. Whoever needs it does it again if it fails, and hears why."""

    def quietly() -> None:
        try:
            work(*args)
        except Exception as error:
            logger.debug("Could not compile ahead: %s", str(error))

    # Not a daemon: NVRTC must not be running while the process unloads it.
    with contextlib.suppress(RuntimeError):  # no thread can be started
        threading.Thread(target=quietly, name="leantrainer-compiler", daemon=False).start()


class KernelCode:
    """The code of each kernel file for one GPU. Any thread may ask, and each file is made once."""

    def __init__(self, libraries: CudaLibraries, arch: int, folder: Path | None) -> None:
        """Raises if NVRTC cannot be loaded, or cannot compile for `arch`."""
        self._nvrtc = (libraries.nvrtc, libraries.nvrtc_builtins)
        self._arch = arch
        self._folder = folder
        # NVRTC tells no patch level, so the library's size stands in for it.
        size = os.path.getsize(libraries.nvrtc) if os.path.isfile(libraries.nvrtc) else 0
        recipe = b"%d %s" % (size, _C.kernel_recipe(*self._nvrtc, arch))
        self._recipe = hashlib.sha256(recipe).hexdigest()[:32]
        self._code: dict[str, bytes] = {}
        self._making: dict[str, threading.Lock] = {}

    def start(self, file: str) -> None:
        if file not in self._making:
            in_background(self._make, file)

    def get(self, file: str) -> bytes:
        if file in self._code:
            return self._code[file]
        with waiting(f"Compiling the GPU kernels of {file}, for their first use"):
            return self._make(file)

    def _make(self, file: str) -> bytes:
        with self._making.setdefault(file, threading.Lock()):
            if file not in self._code:
                self._code[file] = self._read(file) or self._compile(file)
            return self._code[file]

    def _name(self, file: str) -> str:
        return f"{file}-{self._recipe}"

    def _seal(self, file: str, code: bytes) -> bytes:
        return hashlib.sha256(self._name(file).encode() + code).digest()

    def _read(self, file: str) -> bytes | None:
        """Damaged code could compute anything, so what does not match its seal is passed over."""
        try:
            stored = (self._folder / self._name(file)).read_bytes() if self._folder else b""
        except OSError:
            return None
        seal, code = stored[:_SEAL_BYTES], stored[_SEAL_BYTES:]
        return code if seal == self._seal(file, code) else None

    def _compile(self, file: str) -> bytes:
        code, _ = _C.compile_kernel(*self._nvrtc, file, self._arch)
        if self._folder is not None:
            try:
                _write_whole(self._folder / self._name(file), self._seal(file, code) + code)
            except OSError as error:
                logger.info("The next run will compile %s again: %s", file, str(error))
        return code


def _write_whole(path: Path, data: bytes) -> None:
    """Another run sees all of it or none, and runs that write at once do not mix."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        draft = Path(private, path.name)
        draft.write_bytes(data)
        draft.replace(path)
