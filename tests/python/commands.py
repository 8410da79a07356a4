"""What the tests of `recipe run --model` share: tiny models, and commands in processes of their own."""

import gc
import json
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from processes import run_all
from recipe_optim.__main__ import main
from recipe_optim._train import learner
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

LIMIT = 120
TEXT = "".join(f"Crêpe {number} is ready, and pan {number % 7} is hot.\n" for number in range(150))
HUGE_SCALE = "--set scaler.init=2^21 --set scaler.cap=2^21"
RELORA = (
    "relora_fp16 --set reset.every=4 --set schedule.cycle=4 --set schedule.restart_warmup=1 --set schedule.warmup=1"
)


def save_model(folder, kind, seed=0, context=32, hidden=45):
    """GPT-2 has dropout, tied weights and transposed layers. Llama has none of them, and rows that 2 ranks cut unevenly."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=61, show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": context}
    shape |= {"intermediate_size": hidden} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=61, bos_token_id=0, eos_token_id=0, **shape)
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


class Ended(NamedTuple):
    code: int
    out: str
    err: str


def _command(folder, arguments, variables, logs, sabotage):
    # Collecting what the fork has inherited would take longer than the run, and so would a whole sample.
    gc.freeze()
    learner._SAMPLE_TOKENS = 4
    os.chdir(folder)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    for descriptor in (1, 2):
        os.dup2(os.open(f"{logs}.{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    torch.set_num_threads(1)
    if sabotage:
        sabotage()
    sys.argv = ["recipe", "run", *arguments]
    sys.exit(main())


class Desk:
    """A working directory with `text.txt` and the models `gpt2` and `llama`."""

    def __init__(self, folder):
        self.folder, self.device = folder, "cpu"
        (folder / "text.txt").write_text(TEXT, encoding="utf-8")
        for kind in ("gpt2", "llama"):
            save_model(folder / kind, kind)

    def launch(self, arguments, ranks=None, sabotage=None):
        """How each process ends. Ranks get torchrun's variables, but nothing stops the rest when one fails."""
        places = [{}]
        if ranks:
            with socket.create_server(("127.0.0.1", 0)) as free:
                shared = {
                    "WORLD_SIZE": str(ranks),
                    "MASTER_ADDR": "127.0.0.1",
                    "MASTER_PORT": str(free.getsockname()[1]),
                }
            places = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        arguments = [*arguments.split(), *(["--device", self.device] if "--device" not in arguments else [])]
        with tempfile.TemporaryDirectory() as logs:
            jobs = [(self.folder, arguments, place, f"{logs}/{n}", sabotage) for n, place in enumerate(places)]
            processes = run_all(_command, jobs)
            ended = [
                Ended(process.exitcode, *(Path(logs, f"{n}.{descriptor}").read_text() for descriptor in (1, 2)))
                for n, process in enumerate(processes)
            ]
        assert all(end.code is not None and "Traceback" not in end.err for end in ended), ended
        return ended

    def run(self, arguments, ranks=None):
        """The summary of a run that must succeed, without a warning and with all ranks but the first silent."""
        first, *others = self.launch(f"{arguments} --json", ranks)
        # These runs are shorter than the library's warm-up.
        said = first.err.replace("warning: `warmup` is 20 steps, and the run ends", "")
        assert first.code == 0 and "warning" not in said.lower(), first.err
        assert others == [(0, "", "")] * len(others), others
        return json.loads(first.out)

    def refused(self, arguments, code, reason, ranks=None, sabotage=None):
        first, *others = self.launch(arguments, ranks, sabotage)
        assert first.code == code and reason in first.err, first.err
        assert others == [(code, "", "")] * len(others)

    def metrics(self, out, key):
        return [json.loads(line)[key] for line in (self.folder / out / "metrics.jsonl").read_text().splitlines()]

    def state(self, out):
        """Everything that must not depend on where a run was interrupted."""
        names = ("metrics.jsonl", "checkpoint.safetensors", "model/model.safetensors")
        return {name: hash((self.folder / out / name).read_bytes()) for name in names}

    def checkpoint(self, out):
        return load_file(self.folder / out / "checkpoint.safetensors")

    def model(self, path):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder / path, dtype=torch.float32, output_loading_info=True
        )
        assert not any(found.values()), found
        return model

    def held_out_loss(self, path):
        """The validation loss of a run with a context of 32, by transformers' own loss."""
        tokens = transformers.AutoTokenizer.from_pretrained(self.folder / path).encode(TEXT)
        held_out = tokens[-(len(tokens) // 10) :]
        count = len(held_out) // 33
        windows = torch.tensor([held_out[n * (len(held_out) // count) :][:33] for n in range(count)])
        inputs, targets = windows[:, :-1].contiguous(), windows[:, 1:].contiguous()
        return self.model(path)(input_ids=inputs, labels=inputs, shift_labels=targets).loss.item()


@pytest.fixture(name="desk")
def desk_fixture(tmp_path):
    return Desk(tmp_path)
