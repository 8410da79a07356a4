"""Times the whole guarded step beside its peers, in one process, and writes JSON and a chart."""

import argparse
import ctypes
import gc
import json
import platform
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chart
import costs
import matrices
import torch
import workloads
from contenders import (
    Compiled,
    CpuAdam,
    CpuAdamAlone,
    Folded,
    FourBit,
    Package,
    Recipe,
    Torch,
    adam_mini,
    bitsandbytes,
    flashoptim,
    torchao,
)
from measure import race

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: How far contenders may differ. Weights are compared in their own type, and the bf16 ones have 8-bit state.
TOLERANCES = {"fp32": 1e-2, "fp16": 1e-2, "bf16": 0.1}
#: Its iteration is in bf16, and each contender rounds at other points.
MUON_TOLERANCE = 0.03
SCALE = 1024.0


def races(device: str) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Each race's rule, workload, type and contenders."""
    strong = {"recipe": Recipe, "torch, folded by hand": Folded, "torch fused": partial(Torch, fused=True)}
    every = strong | {"torch default": Torch, "torch.compile, flat": Compiled}
    for workload, dtype in [("gpt2", "fp32"), ("gpt2", "fp16"), ("lora", "fp32"), ("tiny", "fp16")]:
        yield "AdamW", workload, dtype, strong if workload == "tiny" else every
    mini = {"recipe": partial(Recipe, rule="adam_mini"), "adam-mini": partial(Package, make=adam_mini)}
    yield "Adam-mini", "gpt2", "fp32", mini
    for workload in ["gpt2", "tiny", *(["llama"] if device == "cuda" else [])]:
        yield "Muon", workload, "fp32", matrices.muons(device)
        yield "Adafactor", workload, "fp32", matrices.adafactors()
    small = {f"recipe, {own} state": partial(Recipe, state=own) for own in ("fp32", "bf16", "fp8", "int8")}
    small |= {"recipe, int4 state": FourBit, "bitsandbytes": partial(Package, make=bitsandbytes)}
    small |= {f"torchao, {own}": partial(Package, make=partial(torchao, kind=own)) for own in ("8bit", "Fp8")}
    if device == "cuda":
        # Each contender holds up to 22 GB.
        yield "AdamW", "llama", "fp32", strong
        yield "AdamW", "llama", "fp16", strong
        small |= {"FlashOptim": partial(Package, make=flashoptim)}
    yield "Small state", "gpt2", "bf16", small
    if device == "cpu":
        # All that the host does for an offloaded model.
        host = {"recipe": Recipe, "CPUAdam alone": CpuAdamAlone, "CPUAdam, cast, clip": CpuAdam}
        yield "The host's step", "gpt2", "bf16", host


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{torch.get_num_threads()} threads of {model[1] if model else platform.processor()}"


def keep_freed_memory() -> None:
    """Else glibc returns each large temporary to the system, and peers that make them pay for page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def show(title: str, result: dict[str, Any]) -> None:
    rows = result["contenders"] | {name: {"median_ms": result[f"{name}_ms"]} for name in ("floor", "copy")}
    first = next(iter(rows.values()))["median_ms"]
    print(f"{title}: {result['elements']:,} elements in {result['tensors']} tensors")
    for name, row in rows.items():
        text = row.get("skipped") or f"{row['median_ms']:9.3f} ms {row['median_ms'] / first:6.2f}x"
        memory = f"{row['peak_bytes_per_element']:6.1f} bytes each" if "peak_bytes_per_element" in row else ""
        print(f"  {name:24}{text}{memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("peers", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", type=re.compile, default="^(?!.*tiny)", help="a pattern for titles, or for `costs`")
    parser.add_argument(
        "--train", choices=["llama", "small", "tiny"], help="time whole training steps of this model instead"
    )
    parser.add_argument("--finetune", metavar="MODEL", help="time whole fine-tuning steps of this model instead")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--out", type=Path, default=Path("runs/peers"), help="the folder for the JSON and the chart")
    args = parser.parse_args()
    keep_freed_memory()
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"hardware": hardware(args.device), "torch": torch.__version__, "rounds": args.rounds, "races": {}}
    print(f"{results['hardware']}, torch {results['torch']}")

    def save() -> None:
        (args.out / f"{args.device}.json").write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()
        torch.cuda.empty_cache()

    if args.train:
        import training

        results["training"] = training.race(args.train, args.device, args.rounds)
        training.show(results["training"])
        return save()
    if args.finetune:
        import finetune

        results["finetune"] = finetune.race(args.finetune, args.device, args.rounds)
        finetune.show(results["finetune"])
        return save()
    for rule, workload, dtype, makers in races(args.device):
        if args.only.search(title := f"{rule}, {workload}, {dtype}"):
            shapes, scale = workloads.named(workload, args.device), SCALE if rule == "AdamW" else None
            job = workloads.Job(shapes, args.device, DTYPES[dtype], scale)
            results["races"][title] = race(
                job, makers, MUON_TOLERANCE if rule == "Muon" else TOLERANCES[dtype], args.rounds
            )
            show(title, results["races"][title])
            del job
            save()
    if results["races"]:
        chart.draw(results, args.out / f"{args.device}.svg")
    if args.only.search("costs"):
        results["costs"] = costs.all_costs(args.device, args.rounds)
        print(*(f"{name}: {json.dumps(value)}" for name, value in results["costs"].items()), sep="\n")
        save()


if __name__ == "__main__":
    main()
