"""The comparison with peers runs, and refuses to time a contender that is wrong."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commands import save_model

PEERS = Path(__file__).parents[2] / "benches" / "peers"


def test_it_writes_json_and_a_chart(device, tmp_path):
    arguments = ["--device", device, "--only", "tiny", "--rounds", "3", "--out", tmp_path]
    subprocess.run([sys.executable, PEERS, *arguments], check=True)
    race, *others = json.loads((tmp_path / f"{device}.json").read_text())["races"].values()
    assert [other["contenders"]["torch"]["median_ms"] > 0 for other in others] == [True] * 2
    assert race["bytes"] / race["elements"] == pytest.approx(28, rel=0.01)
    assert [row["median_ms"] > 0 for row in race["contenders"].values()] == [True] * 3
    assert "torch fused" in (tmp_path / f"{device}.svg").read_text()


def test_it_times_training_steps(device, tmp_path):
    arguments = ["--device", device, "--train", "tiny", "--rounds", "2", "--out", tmp_path]
    subprocess.run([sys.executable, PEERS, *arguments], check=True)
    rows = json.loads((tmp_path / f"{device}.json").read_text())["training"]["contenders"]
    assert rows["FSDP2"]["median_ms"] > 0
    assert rows["release"]["bytes"]["in_a_step"] < rows["offload"]["bytes"]["in_a_step"]


def test_it_times_a_fine_tune(device, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PEERS)
    import finetune

    save_model(tmp_path, "llama", context=512, hidden=64)
    monkeypatch.setattr(finetune, "CONTENDERS", {k: v for k, v in finetune.CONTENDERS.items() if "8-bit" not in k})
    found = finetune.race(str(tmp_path), device, 2)
    for rows in (found["full"], found["LoRA"]):
        assert [min(row["peak_mb"], row["tokens_per_s"], row["step_ms"]) > 0 for row in rows.values()] == [True] * 4


def test_a_contender_that_forgets_to_clip_is_caught(monkeypatch):
    monkeypatch.syspath_prepend(PEERS)
    import contenders
    import measure
    import workloads

    monkeypatch.setattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", lambda *_: None)
    job = workloads.Job(workloads.named("tiny", "cpu"), "cpu", torch.float32, 1024)
    with pytest.raises(SystemExit, match="`torch` differs"):
        measure.race(job, {"recipe": contenders.Recipe, "torch": contenders.Torch}, 1e-2, 1)
