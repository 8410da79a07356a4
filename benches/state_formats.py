"""Trains with each format of state and several seeds, and gives each one's validation loss beside fp32 state's.

Any other arguments go to `recipe run`.
"""

import argparse
import json
import statistics
import subprocess
from itertools import product
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe")
    parser.add_argument("--states", nargs="+", default=["bf16", "int8", "fp8", "int4"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/formats"))
    args, flags = parser.parse_known_args()
    states, seeds, losses = ["fp32", *args.states], range(args.seeds), {}
    for seed, state in product(seeds, states):
        own = ["--set", f"precision.state={state}", "--seed", str(seed), "--out", str(args.out / f"{state}-{seed}")]
        command = ["recipe", "run", args.recipe, *own, *flags, "--resume", "--json"]
        losses[state, seed] = json.loads(subprocess.check_output(command))["validation_loss"]
    for state in states:
        mean = statistics.mean(losses[state, seed] for seed in seeds)
        changes = ", ".join(f"{losses[state, seed] / losses['fp32', seed] - 1:+.2%}" for seed in seeds)
        print(f"{state}: {mean:.4f}; for each seed {changes}")


if __name__ == "__main__":
    main()
