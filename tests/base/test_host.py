import os
from pathlib import Path

import pytest

from leantrainer.base import host

V1 = (
    "cgroup cgroup rw,cpu,memory",
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    "total_inactive_file 1000\ntotal_active_file 700\ntotal_dirty 150\ntotal_writeback 50\n",
)
V2 = (
    "cgroup2 cgroup2 rw",
    ("memory.max", "memory.current"),
    "anon 3300\ninactive_file 1000\nactive_file 700\nfile_dirty 150\nfile_writeback 50\n",
)
# name -> the version, the process's group, the mount's root, and the folder that has the limit
LAYOUTS = {
    "an ancestor": (V2, "0::/job/task", "/", "job"),
    "a container's own root": (V1, "4:cpu,memory:/docker/1f", "/docker/1f", ""),
    "below a container's root": (V1, "4:cpu,memory:/docker/1f/job", "/docker/1f", "job"),
    "a group that the mount hides": (V1, "4:cpu,memory:/elsewhere", "/", ""),
    "Colab": (V2, "0::/../../jupyter-children", "/../..", "jupyter-children"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cgroups_limit_counts_less_its_clean_page_cache(tmp_path, layout):
    (kind, (limit, usage), stat), line, root, limited = LAYOUTS[layout]
    mount = tmp_path / "control groups"
    for folder, most in ((mount / limited, "9000\n"), (mount / limited / "task", "max\n")):
        folder.mkdir(parents=True)
        for name, text in {limit: most, usage: "5000\n", "memory.stat": stat}.items():
            (folder / name).write_text(text)
    escaped = str(mount).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(f"7:pids:/\n{line}\n")
    (tmp_path / "mountinfo").write_text(
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 {root} {escaped} rw shared:4 - {kind}\n"
    )
    assert host.available_memory(tmp_path) == 9000 - 5000 + 1000 + 500


def test_no_cgroup_leaves_the_machines_own_figure(tmp_path):
    assert host.available_memory(tmp_path) > 2**20


def test_the_default_spill_folder_is_never_tmpfs_or_the_output(monkeypatch):
    if not (os.path.isdir("/dev/shm") and host.is_in_memory(Path("/dev/shm"))):
        pytest.skip("no tmpfs here")
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    chosen = host.default_spill_dir(None)
    assert chosen != Path("/dev/shm")
    assert chosen is None or host.default_spill_dir(str(chosen)) != chosen
