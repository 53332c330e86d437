"""Picks the tests that suit the devices here, and runs op tests on every backend.

LEANTRAINER_TEST_BACKEND=cuda or =sim picks one backend alone.
"""

import gc
import os
import sys
from unittest import mock

import pytest

from cuda_sim import virtual_gpu
from quick_imports import quick_imports

with quick_imports():
    import torch

    from leantrainer.ops import devices

CHOSEN = os.environ.get("LEANTRAINER_TEST_BACKEND")
ON_THIS_MACHINE = ["widest", "portable", *(["cuda"] if torch.cuda.is_available() else [])]
LANES = {"widest": 16, "avx2": 8, "portable": 4}  # test_instruction_sets.py samples the second
GPUS = torch.cuda.device_count()
# marker -> whether the tests that have it can run here
CAN_RUN = {
    "gpu": GPUS >= 1,
    "two_gpus": GPUS >= 2,
    "virtual_gpu": GPUS >= 1 and virtual_gpu.IS_RUNNING,
    "real_gpu": GPUS >= 1 and not virtual_gpu.IS_RUNNING,
    "cpu_only": GPUS == 0,
    "large": CHOSEN != "sim",
}


def pytest_configure(config):
    if CHOSEN and CHOSEN not in [*ON_THIS_MACHINE, "avx2", "sim"]:
        raise pytest.UsageError(
            f"LEANTRAINER_TEST_BACKEND is {CHOSEN!r}, but this machine has only "
            f"{', '.join(ON_THIS_MACHINE)}, avx2 and sim"
        )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with quick_imports():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Going offline on import would pass or fail other tests by what happens to be cached."""

    def hub_settings():
        return {name: value for name, value in os.environ.items() if name.endswith("_OFFLINE")}

    before = hub_settings()
    report = yield
    if hub_settings() != before:
        report.outcome, report.longrepr = "failed", "importing it changes the hub's offline mode"
    return report


def pytest_collection_modifyitems(config, items):
    """Tests for other devices have passes of their own, so they do not count as skipped."""

    def can_run(item):
        return all(CAN_RUN.get(marker.name, True) for marker in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


@pytest.fixture(autouse=True)
def _restored_environment():
    """TrainingArguments 4.57 keeps its precision and compiler in variables that later ones read."""
    # Tests look for phrases in reports, which a narrower terminal would break across lines.
    with mock.patch.dict(os.environ, COLUMNS="1000"):
        yield


@pytest.fixture(params=[CHOSEN] if CHOSEN else ON_THIS_MACHINE)
def backend(request, monkeypatch):
    """The torch device whose tensors the backend under test serves."""
    if request.param == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    if request.param == "sim":
        from cuda_sim.device import simulated_device

        device = simulated_device()
    else:
        device = devices.CpuDevice(LANES[request.param])
    place = torch.device("cpu")
    monkeypatch.setitem(devices.opened, place, device)
    return place


@pytest.fixture(autouse=True)
def _quick_collections():
    """Models and compilers are imported on first use, long after collection."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def packed_at_any_size():
    from scarcity import pack_any_size

    pack_any_size()


@pytest.fixture(autouse=True)
def _plenty_of_memory_again():
    yield
    if scarcity := sys.modules.get("scarcity"):
        scarcity.PATCHES.close()
