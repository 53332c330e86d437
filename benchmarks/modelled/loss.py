"""Counts the loss's work at full size in the CUDA simulator, and models its time on a T4.

No GPU is involved. The counts are the real backend's; the times follow from roofline.py.
"""

import argparse
import importlib
import json
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from benchmarks.harness import tables
from benchmarks.harness.machine import ROOT
from benchmarks.loss.heads import BERT_MLM, GEMMA2, GPT2, QWEN2, Head
from benchmarks.modelled.roofline import T4, Roofline, product
from leantrainer.base.sizes import parse_size

if TYPE_CHECKING:
    from benchmarks.modelled.work_counts import Counts

HEADS = {
    "GPT-2": GPT2,
    "BERT masked-LM": BERT_MLM,
    "Qwen2-0.5B": QWEN2,
    "Llama-3.2-1B": Head(2048, 2048, 128256),
    "Gemma-2-2B": GEMMA2,
    "Llama-3.1-8B": Head(2048, 4096, 128256),
    "GPT-2, 10x rows": replace(GPT2, rows=10 * GPT2.rows),
    "2 labels": replace(GPT2, classes=2, has_bias=True),
}
WEIGHTS: dict[str, dict[str, Any]] = {
    "fp32": {"has_fp32_weights": True},
    "fp16": {},
    "frozen": {"is_frozen": True},
}


def described(counts: "Counts", gpu: Roofline) -> dict[str, Any]:
    by_name = {
        name: [launch for launch in counts.launches if launch.name == name]
        for name in sorted({launch.name for launch in counts.launches})
    }
    shapes = Counter("x".join(map(str, launch.shape)) for launch in by_name.get("gemm", []))
    return {
        "plan": counts.plan,
        "modelled_ms": 1000 * gpu.seconds(counts.launches, counts.syncs),
        "launches": len(counts.launches),
        "syncs": counts.syncs,
        "peak_bytes": counts.peak_bytes,
        "gemm_shapes": shapes,
        "kernels": {
            name: {
                "launches": len(launches),
                "bytes": sum(launch.bytes for launch in launches),
                "reread_bytes": sum(launch.reread for launch in launches),
                "modelled_ms": 1000 * gpu.seconds(launches),
            }
            for name, launches in by_name.items()
        },
    }


def floor_ms(head: Head, gpu: Roofline) -> float:
    """The products that no method can avoid: three, or two for a frozen head."""
    kept, hidden, classes = head.kept_rows, head.hidden, head.classes
    shapes = [(kept, classes, hidden), (kept, hidden, classes), (classes, hidden, kept)]
    return 1000 * gpu.seconds(product(*shape) for shape in shapes[: 2 if head.is_frozen else 3])


def model_cases(gpu: Roofline, scratch: int) -> list[dict[str, Any]]:
    sys.path.insert(0, str(ROOT / "tests"))  # the simulator
    importlib.import_module("cuda_sim.build").install_stand_in()  # which the next import loads
    from benchmarks.modelled.work_counts import count_eager, count_fused, count_ideal

    cases = []
    for name, shape in HEADS.items():
        for weights, options in WEIGHTS.items():
            head = replace(shape, dtype=torch.float16, **options)
            cases.append(
                {
                    "head": name,
                    "weights": weights,
                    "floor_ms": floor_ms(head, gpu),
                    "leantrainer": described(count_fused(head, scratch), gpu),
                    "eager": described(count_eager(head), gpu),
                    "ideal_compiled": described(count_ideal(head), gpu),
                }
            )
    return cases


def table_row(case: dict[str, Any]) -> dict[str, str]:
    ours, compiled, eager = case["leantrainer"], case["ideal_compiled"], case["eager"]
    ways = {"Ours": ours, "Compiled": compiled, "Eager": eager}
    return {
        "Head": case["head"],
        "Weights": case["weights"],
        "Plan": ours["plan"],
        "Floor ms": f"{case['floor_ms']:.2f}",
        **{f"{name} ms": f"{way['modelled_ms']:.2f}" for name, way in ways.items()},
        "Ours over compiled": f"{ours['modelled_ms'] / compiled['modelled_ms']:.2f}",
        **{f"{name} MiB": f"{way['peak_bytes'] / 2**20:.0f}" for name, way in ways.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every count here")
    parser.add_argument("--scratch", default="128MiB")
    parser.add_argument(
        "--flops-share", type=float, default=T4.flops_share, help="of the peak, for products"
    )
    options = parser.parse_args()
    gpu = replace(T4, flops_share=options.flops_share)
    scratch = parse_size(options.scratch, "--scratch")

    cases = model_cases(gpu, scratch)
    print("Modelled, not measured: a forward and backward pass in fp16 on a T4's roofline.")
    print(
        f"Assumes {gpu.peak_flops * gpu.flops_share / 1e12:.0f} TFLOPS, "
        f"{gpu.peak_bandwidth * gpu.bandwidth_share / 1e9:.0f} GB/s, "
        f"{gpu.launch_seconds * 1e6:.0f} us a launch and {gpu.sync_seconds * 1e6:.0f} us a sync. "
        f"Scratch is {options.scratch}."
    )
    tables.publish("modelled-t4", [table_row(case) for case in cases])
    if options.json:
        result = {"modelled": True, "assumptions": asdict(gpu), "scratch": scratch, "cases": cases}
        options.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
