"""The native module's CUDA entry, on the stand-in driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_steps_with_raw_pointers(tmp_path):
    for name in ("libcuda.so", "libcuda.so.1"):
        (tmp_path / name).symlink_to(ROOT / "target/debug/libsim_cuda.so")
    # This NVRTC is the one whose PTX the stand-in knows.
    nvrtc = next(ROOT.glob(".venv/lib/python3*/site-packages/nvidia/cu13/lib"), None)
    assert nvrtc, "scripts/test installs NVRTC"
    env = {"LD_LIBRARY_PATH": str(tmp_path), "RECIPE_NVRTC": str(nvrtc), "RECIPE_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, Path(__file__).with_name("raw_step.py")], env=os.environ | env)
    found = json.loads(output)
    # Unscaled gradients of 0.25, then 0.5 at half the scale. The last element's second one is clipped to 1.
    assert found["weights"] == [1 - 0.125 - 0.3125] * 1000 + [1 - 0.125 - 0.5625]
    assert [found["run"][name] for name in ("applied", "skipped_total", "scale")] == [2, 1, 4]
    assert found["calls"] == [1, 0, 0]
    assert found["without_gradient"] == [[2 * 1001], 0]
