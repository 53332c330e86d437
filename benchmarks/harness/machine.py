"""Where the benchmarks run."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/bench"
PACKAGES = ("torch", "transformers", "trl", "liger_kernel", "unsloth", "cut_cross_entropy")


def first_device() -> torch.device:
    """Also hides the other GPUs, over which Trainer would spread with DataParallel."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def describe_machine(place: torch.device) -> str:
    if place.type == "cuda":
        hardware = torch.cuda.get_device_name(place)
        hardware = f"A virtual {hardware}" if "VIRTUAL_GPU_LIBRARY" in os.environ else hardware
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        hardware = f"{next(names, platform.machine())}, {os.cpu_count()} cores"
    parts = [hardware, f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return ", ".join(parts)
