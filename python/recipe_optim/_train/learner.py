"""A Hugging Face model and its optimizer on one rank. `trainer/pretrained.rs` calls these methods by name."""

import dataclasses
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import _native
from .._torch.distributed import local
from .._torch.dtypes import DTYPES
from .._torch.modules import find_head_dim, named_parameters
from ..errors import StalledError
from ..optimizer import RecipeOptimizer
from .base_model import BaseModel
from .cpu_matmul import fast_matmul
from .failures import UsageError
from .launch import Team
from .sharding import accumulating, distribute, whole
from .storage import Storage

if TYPE_CHECKING:
    from .lora import Adapters

_PROMPT_TOKENS, _SAMPLE_TOKENS, _TEMPERATURE = 32, 64, 0.7


class Learner:
    """`load` comes first, and `prepare` before anything that trains."""

    def __init__(self, team: Team, shard: bool) -> None:
        self._team, self._shard = team, shard
        self._adapters: Adapters | None = None
        #: The first tensor that has diverged on any rank.
        self._diverged: str | None = None

    def load(self, name: str, dtype: str, seed: int) -> dict[str, Any]:
        self._dtype, self._seed = DTYPES[dtype], seed
        # For weights that the files lack, and for the first adapters.
        torch.manual_seed(seed)
        self._source = BaseModel(name, self._dtype, self._team.device, is_quiet=self._team.rank > 0)
        self._model = self._source.model
        return self._source.describe()

    def tokenize(self, text: bytes) -> bytes:
        return self._source.tokenize(text)

    def prepare(self, recipe: str, lora: int | None, batch: int, context: int, inexact: bool) -> dict[str, Any]:
        self._batch, self._context, team = batch, context, self._team
        if not inexact:
            torch.set_deterministic_debug_mode("error")
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if self._source.is_quantized:
            self._prepare_quantized(lora, bool(_native.Recipe(recipe).describe()["tables"]["reset"]))
        if lora is not None:
            from .lora import Adapters

            self._adapters = Adapters(self._model, lora)
        self._module = distribute(self._model, team, self._shard)
        # Taken now, because after a forward pass FSDP2 may show whole copies in place of the shards.
        self._tensors: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
        self._trained = [(name, param) for name, param in named_parameters(self._model) if param.requires_grad]
        if self._source.is_quantized:
            # The rest never changes, and includes the tensors that describe the codes.
            self._tensors = dict(self._trained)
        self._opt = RecipeOptimizer(self._trained, _native.Recipe(recipe), head_dim=find_head_dim(self._model))
        self._storage = Storage(self._tensors, self._opt)

        device = f"{team.device} ({torch.cuda.get_device_name()})" if team.device.type == "cuda" else "cpu"
        if team.is_joined:
            device += f", {team.size} rank{'s' * (team.size > 1)} with {'FSDP2' if self._shard else 'DDP'}"
        groups = self._opt.param_groups
        return {"device": device, "trained_parameters": sum(p.numel() for group in groups for p in group["params"])}

    def _prepare_quantized(self, lora: int | None, has_resets: bool) -> None:
        problems = {
            "its weights cannot be trained. Add --lora": lora is None,
            "adapters cannot be merged into it at a reset. Add `--set reset=false`": has_resets,
            "FSDP2 cannot cut it. Leave out --shard": self._shard,
        }
        if problem := next((problem for problem, applies in problems.items() if applies), None):
            raise UsageError(f"{self._source.name} is quantized, so {problem}")
        if self._model.supports_gradient_checkpointing:
            # transformers has renamed it.
            (
                getattr(self._model, "activation_checkpointing_enable", None)
                or self._model.gradient_checkpointing_enable
            )()

    def attempt(self, windows: bytes, seed: int, is_reset: bool) -> tuple[float, dict[str, Any], str | None]:
        """The loss, the statistics, and a stall's message. `windows` are those of all ranks."""
        opt, team = self._opt, self._team
        if is_reset:
            self._restart_adapters()
        self._model.train()
        own = list(enumerate(self._batches(windows)))[team.rank :: team.size]
        total = torch.zeros((), dtype=torch.float64, device=team.device)
        for number, batch in own:
            # A batch's dropout depends on neither the rank that gets it nor an earlier stop.
            torch.manual_seed(seed ^ number)
            with accumulating(self._module, opt, number == own[-1][0]), fast_matmul(team.device, self._dtype):
                loss = self._loss(self._module, batch) / len(own)
                opt.scale(loss).backward()
            total += loss.detach()

        stall = None
        # On a GPU `stats` learns of a stall first.
        for call in (opt.step, opt.stats):
            try:
                call()
            except StalledError as error:
                stall = str(error)
        opt.zero_grad()
        self._share_divergence()
        return team.mean(total), self.stats(), stall

    def _share_divergence(self) -> None:
        """A rank knows of its own shards only, and the loop runs on rank 0."""
        if self._shard:
            names = [None, *reversed(self._opt._controller.variables.labels)]
            own = torch.tensor(names.index(self._opt.stats().diverged), device=self._team.device)
            self._diverged = names[int(self._team.largest(own))]

    def _restart_adapters(self) -> None:
        """Comes before the forward pass of a reset's step, so that the fresh state only ever sees the fresh adapters."""
        if self._adapters is not None:
            seed = (self._seed * 1_000_003 + self._opt.stats().step) % 2**64
            self._storage.changed.update(self._adapters.restart(self._tensors, seed))

    def _batches(self, windows: bytes) -> tuple[Tensor, ...]:
        return tuple(_tokens(windows).view(-1, self._context + 1).split(self._batch))

    def _loss(self, module: nn.Module, batch: Tensor) -> Tensor:
        batch = batch.to(self._team.device)
        logits = module(input_ids=batch[:, :-1].contiguous(), use_cache=False).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())

    def stats(self) -> dict[str, Any]:
        stats = self._opt.stats()
        return dataclasses.asdict(stats) | {"diverged": self._diverged or stats.diverged}

    def recipe(self) -> Any:
        return self._opt._controller.recipe.native.__reduce__()[1][0]

    def contents(self) -> dict[str, Any]:
        return self._storage.contents()

    def give(self, name: str) -> bytes:
        return self._storage.give(name, is_wanted=self._team.rank == 0)

    def take(self, data: bytes = b"", **stored: Any) -> None:
        self._storage.take(data, **stored)

    def restore(self, rest: str, retune: bool) -> None:
        self._storage.restore(rest, retune)

    def set(self, key: str, value: str) -> None:
        self._opt.set(key, value)

    @torch.no_grad()
    def peak(self) -> tuple[str, float]:
        """The trained tensor with the largest weight on any rank, and that weight's size. NaN counts as infinite."""
        parts = [local(param) for _, param in self._trained]
        sizes = torch.stack([(part.abs().max() if part.numel() else part.new_zeros(())).float() for part in parts])
        size, at = self._team.largest(sizes.nan_to_num(math.inf, math.inf)).max(0)
        return self._trained[int(at)][0], size.item()

    @torch.no_grad()
    def validate(self, windows: bytes) -> float:
        self._model.eval()
        batches = self._batches(windows)
        with fast_matmul(self._team.device, self._dtype):
            total = sum(self._loss(self._model, batch).item() * len(batch) for batch in batches)
        if self._shard:
            # FSDP2 keeps the outermost weights whole for a backward pass, and would miss a change to their shards.
            self._model.reshard()
        return total / sum(map(len, batches))

    @torch.no_grad()
    def sample(self, prompt: bytes, seed: int) -> bytes:
        self._model.eval()
        tokens, generator = _tokens(prompt)[-_PROMPT_TOKENS:].tolist(), torch.Generator().manual_seed(seed)
        start = len(tokens)
        # Every rank takes every pass, whatever comes of it, because a sharded one needs them all.
        for _ in range(_SAMPLE_TOKENS):
            context = torch.tensor([tokens[-self._context :]], device=self._team.device)
            with fast_matmul(self._team.device, self._dtype):
                logits = self._model(input_ids=context, use_cache=False).logits[0, -1]
            odds = (logits[: len(self._source.tokenizer)].float().cpu() / _TEMPERATURE).softmax(0)
            if odds.isfinite().all():
                tokens += torch.multinomial(odds, 1, generator=generator).tolist()
        return str(self._source.tokenizer.decode(tokens[start:])).encode()

    def export(self, folder: bytes) -> None:
        """Saves the tokenizer, the model with any adapters merged, and the adapters by themselves."""
        path = Path(os.fsdecode(folder))
        # After a reset has merged some, the last adapters are only a part of what has been learnt.
        if self._adapters is not None and not any(".base_layer." in name for name in self._storage.changed):
            self._adapters.save(path / "adapter" if self._team.rank == 0 else None, self._source.name, self._tensors)
        if self._team.rank == 0:
            self._source.tokenizer.save_pretrained(path)
        if not self._source.is_quantized:
            self._save_merged(path)

    def _save_merged(self, folder: Path) -> None:
        state: dict[str, Tensor] = {}
        # Tied weights must stay one tensor.
        copies: dict[int, Tensor] = {}
        for name, own in self._tensors.items():
            if (found := self._adapters.fold(name, self._tensors) if self._adapters else (name, own)) is None:
                continue
            if id(own) not in copies:
                value = whole(found[1])
                copies[id(own)] = value.cpu() if self._team.rank == 0 else torch.empty(0)
            state[found[0]] = copies[id(own)]
        if self._team.rank == 0:
            self._model.save_pretrained(folder, state_dict=state)


def _tokens(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.int32).long()
