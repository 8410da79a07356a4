"""The contenders among optimizers that treat a weight as a matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from contenders import ADAM, MAX_NORM, Contender, Package, Recipe
from torch import Tensor
from workloads import Job

MUON: dict[str, Any] = {"lr": ADAM["lr"], "weight_decay": ADAM["weight_decay"], "adjust_lr_fn": "match_rms_adamw"}
NOT_HIDDEN = ("wte", "wpe", "embed", "lm_head")


class RecipeMuon(Recipe):
    def __init__(self, job: Job, rule: str = "muon") -> None:
        selections = [{"match": [f"*{word}*" for word in NOT_HIDDEN]}, {"max_ndim": 1}]
        groups = [selection | {"rule": "adamw", **ADAM} for selection in selections]
        super().__init__(job, rule, MUON, groups)


class RecipeGramMuon(RecipeMuon):
    #: Its polynomials are others than Muon's.
    latitude = 0.3

    def __init__(self, job: Job) -> None:
        super().__init__(job, "gram_muon")


class TorchMuon(Contender):
    """clip_grad_norm_, Muon for the hidden matrices, and fused AdamW for the rest. Nothing checks for infs."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        hidden = {n: p for n, p in self.named.items() if p.ndim == 2 and not any(word in n for word in NOT_HIDDEN)}
        self.muon = torch.optim.Muon(hidden.values(), **MUON)
        self.adamw = torch.optim.AdamW([p for n, p in self.named.items() if n not in hidden], **ADAM, fused=True)

    def step(self) -> Tensor:
        norm = torch.nn.utils.clip_grad_norm_(self.params, MAX_NORM)
        self.muon.step()
        self.adamw.step()
        return norm


class TorchMuonInFp32(TorchMuon):
    """The same, made to iterate in fp32, which is far faster on a CPU that has no bf16 instructions."""

    def step(self) -> Tensor:
        with mock.patch.object(torch, "bfloat16", torch.float32):
            return super().step()


def transformers_adafactor(named: dict[str, Any]) -> torch.optim.Optimizer:
    from transformers import Adafactor

    return Adafactor(named.values())


def muons(device: str) -> dict[str, Callable[[Job], Contender]]:
    makers: dict[str, Callable[[Job], Contender]] = {"recipe": RecipeMuon, "recipe, gram_muon": RecipeGramMuon}
    return makers | {"torch": TorchMuon} | ({"torch, in fp32": TorchMuonInFp32} if device == "cpu" else {})


def adafactors() -> dict[str, Callable[[Job], Contender]]:
    # torch's own eps1 is above these clipped gradients' squares, where it and transformers' part ways.
    eps = (1e-18, 1e-3)
    return {
        "recipe": partial(Recipe, rule="adafactor", hypers={"eps": eps}),
        "recipe, adafactor_hf": partial(Recipe, rule="adafactor_hf", hypers={}),
        "torch": partial(Package, make=lambda named: torch.optim.Adafactor(named.values(), eps=eps)),
        "torch foreach": partial(
            Package, make=lambda named: torch.optim.Adafactor(named.values(), eps=eps, foreach=True)
        ),
        "transformers": partial(Package, make=transformers_adafactor),
    }
