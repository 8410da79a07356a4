"""Runs a function as several ranks: real processes, over loopback."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from recipe_optim import RecipeWarning

LIMIT = 120
#: Each rank is forked from a process that has made the slow imports.
CONTEXT = multiprocessing.get_context("forkserver")
SLOW = ["peft", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
SLOW += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
# Some of them start CUDA, which does not survive a fork.
CONTEXT.set_forkserver_preload(["pytest", "torch", *([] if torch.cuda.is_available() else SLOW)])


def run_all(target, jobs):
    """Runs `target(*job)` for each job at once, and returns the processes. Those past the limit are killed."""
    processes = [CONTEXT.Process(target=target, args=job, daemon=True) for job in jobs]
    for process in processes:
        process.start()
    deadline = time.monotonic() + LIMIT
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    return processes


def on_ranks(count, function, *arguments, backend="gloo"):
    """What `function(rank, *arguments)` returns on each. It fails if one raises, dies or hangs."""
    with tempfile.TemporaryDirectory() as folder:
        job = (count, backend, Path(folder), function, arguments)
        ranks = run_all(_rank, [(rank, *job) for rank in range(count)])
        errors = [f"{path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        assert [process.exitcode for process in ranks] == [0] * count
        return [pickle.loads(Path(folder, f"rank{rank}").read_bytes()) for rank in range(count)]


def _rank(rank, count, backend, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", RecipeWarning)
    try:
        timeout = datetime.timedelta(seconds=LIMIT / 2)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, count, rank)
        (folder / f"rank{rank}").write_bytes(pickle.dumps(function(rank, *arguments)))
        dist.barrier()
        dist.destroy_process_group()
    except BaseException:
        (folder / f"rank{rank}.error").write_text(traceback.format_exc(-6))
        raise
