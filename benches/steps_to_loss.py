"""Trains with each recipe at several rates and seeds, and says how soon its best rate reaches the first one's loss."""

import argparse
import json
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="the file to train on")
    parser.add_argument("--recipes", nargs="+", default=["adam_bf16", "muon_bf16"])
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/steps"))
    args = parser.parse_args()
    seeds = range(args.seeds)

    def recipe(*words: object) -> Any:
        done = subprocess.run(["recipe", *map(str, words), "--json"], stdout=subprocess.PIPE, check=False)
        # A run that has diverged exits with 1, and still has a summary.
        return json.loads(done.stdout) if done.stdout else done.check_returncode()

    def folder(name: str, rate: float, seed: int) -> Path:
        return args.out / f"{Path(name).stem}-{rate:g}-{seed}"

    def final_loss(run: tuple[str, float, int]) -> float:
        name, rate, seed = run
        flags = ["--data", args.text, "--steps", args.steps, "--seed", seed, "--validate-every", 20, "--resume"]
        summary = recipe("run", name, "--set", f"optimizer.lr={rate}", "--out", folder(*run), *flags)
        return float(summary["validation_loss"] if summary["finished"] else "inf")

    runs = list(product(args.recipes, args.rates, seeds))
    with ThreadPoolExecutor(args.jobs) as pool:
        losses = dict(zip(runs, pool.map(final_loss, runs), strict=True))
    best = {}
    for name in args.recipes:
        means = {rate: statistics.mean(losses[name, rate, seed] for seed in seeds) for rate in args.rates}
        best[name] = min(means, key=means.__getitem__)
        print(f"{name}: {', '.join(f'{loss:.3f} at {rate:g}' for rate, loss in means.items())}")
    for seed in seeds:
        folders = [folder(name, rate, seed) for name, rate in best.items()]
        for run in recipe("compare", *folders, "--out", args.out / f"seed{seed}.html")["runs"]:
            print(
                f"{run['run']}: ends at {run['validation_loss']:.3f}; reaches the target at step {run['reached_step']}"
            )


if __name__ == "__main__":
    main()
