"""The devices that an estimate can be for."""

import re
from typing import NamedTuple

import torch

from leantrainer.base.gauges import GpuGauge
from leantrainer.base.host import available_memory
from leantrainer.base.sizes import parse_size
from leantrainer.safeguards.bf16 import FIRST_ARCH_WITH_BF16

# name -> GiB that PyTorch can use once the driver has its share, compute capability times ten,
# and the published dense TFLOP/s in 16 bits and in fp32
GPUS = {
    "t4": (14.5, 75, (65, 8.1)),
    "p100": (15.5, 60, (18.7, 9.3)),
    "v100": (15.3, 70, (125, 15.7)),
    "l4": (21.5, 89, (121, 30)),
    "a10g": (21.5, 86, (70, 35)),
    "rtx3060": (11.3, 86, (25, 12.7)),
    "rtx3090": (23.2, 86, (71, 35.6)),
    "rtx4090": (23.0, 89, (165, 82.6)),
    "a100": (39.0, 80, (312, 19.5)),
    "a100-80gb": (78.5, 80, (312, 19.5)),
    "h100": (78.5, 90, (989, 67)),
}
# As nvidia-smi and people write them. A V100 of 32 GB is not among them.
_OTHER_NAMES = {"p10016gb": "p100", "v10016gb": "v100", "a10040gb": "a100", "h10080gb": "h100"}
_OTHER_NAMES |= {gpu.removeprefix("rtx"): gpu for gpu in GPUS if gpu.startswith("rtx")}
_ARCH_OF_A_SIZE = 80
COLAB_RAM = 9 * 2**30  # what Python and its libraries leave of a free Colab's 12.7 GB


class Target(NamedTuple):
    name: str
    capacity: int
    gpu_arch: int | None  # None for a CPU
    is_here: bool = False
    teraflops: tuple[float, float] | None = None

    @property
    def lacks_bf16(self) -> bool:
        return self.gpu_arch is not None and self.gpu_arch < FIRST_ARCH_WITH_BF16


def gpu_arch(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|pcie|sxm\d?|hbm\d|[\s_-]", "", name.lower())


def machine_size(value: int | str, name: str) -> int:
    size = parse_size(value, name)
    if size < 2**20:
        raise ValueError(f"{name}={value!r} is only {size} bytes: add a unit, as in '16GiB'")
    return size


def _known_gpu(plain_name: str) -> Target | None:
    for gpu, (gibibytes, arch, teraflops) in GPUS.items():
        if _OTHER_NAMES.get(plain_name, plain_name) == _plain(gpu):
            return Target(gpu, int(gibibytes * 2**30), arch, teraflops=teraflops)
    return None


def find_target(device: int | str | torch.device) -> Target:
    name = _plain(str(device))
    if name == "cpu":
        return Target("cpu", available_memory(), None, is_here=True)
    if re.fullmatch(r"cuda(:\d+)?", name):
        device = torch.device(name)
        if (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"there is no device {name!r} here: name a GPU, such as 't4'")
        model = torch.cuda.get_device_name(device)
        known = _known_gpu(_plain(model))
        speed = known.teraflops if known else None
        return Target(model, GpuGauge(device).limit(), gpu_arch(device), True, speed)
    if known := _known_gpu(name):
        return known
    if isinstance(device, torch.device) or not re.match(r"[\d.]", name):
        raise ValueError(
            f"device must be cpu, cuda, a size such as '24GiB', or one of {', '.join(GPUS)}, "
            f"not {device!r}"
        )
    return Target("a GPU", machine_size(device, "device"), _ARCH_OF_A_SIZE)
