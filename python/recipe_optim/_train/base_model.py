"""The model that a run starts from, and its tokenizer."""

import hashlib
import logging
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import _warn
from .failures import RunError

#: Characters in a piece of text for the tokenizer, whose memory grows with the piece, and pieces in a call.
_PIECE, _PIECES = 1 << 16, 64


def raw(tensor: Tensor) -> memoryview:
    """A tensor's bytes."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def load_pretrained(name: str, what: str, kind: Any, **options: Any) -> Any:
    """`kind.from_pretrained`, with the command's errors."""
    path = Path(name)
    if (path.exists() or path.is_absolute() or name.startswith(".")) and not (path / "config.json").is_file():
        why = "is no folder with a config.json" if path.exists() else "does not exist"
        raise RunError(f"{name} {why}; give --model a folder that `save_pretrained` wrote, or a name on the hub")
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        # After its first paragraph a message may list every architecture there is.
        cause = str(error).strip().partition("\nModel type should be")[0]
        raise RunError(f"cannot load the {what} {name}: {cause}") from error


class BaseModel:
    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, is_quiet: bool) -> None:
        if is_quiet:
            transformers.logging.set_verbosity_error()
        if is_quiet or not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        # As it is imported, bitsandbytes looks for an inference kernel, and on some CPUs says that it has found none.
        for package in ("bitsandbytes", "kernels"):
            logging.getLogger(package).setLevel(logging.ERROR)
        self.name = name
        config = load_pretrained(name, "model", transformers.AutoConfig)
        self.is_quantized = bool(getattr(config, "quantization_config", None))
        # A quantized model cannot be moved afterwards.
        place = {"device_map": {"": device}} if self.is_quantized else {}
        self.model: Any = load_pretrained(name, "model", transformers.AutoModelForCausalLM, dtype=dtype, **place)
        for module in self.model.modules():
            # Else bitsandbytes repacks a 4-bit weight at the first validation, into a form that has no backward pass.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        self.tokenizer: Any = load_pretrained(name, "tokenizer", transformers.AutoTokenizer)
        # A folder without a tokenizer's files still gives one, which knows only its special tokens.
        if len(self.tokenizer) <= len(set(self.tokenizer.all_special_tokens)):
            raise RunError(f"{name} has no tokenizer; save one there with `tokenizer.save_pretrained`")

    def describe(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.model.state_dict().items()):
            digest.update(name.encode())
            digest.update(raw(tensor))
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return {
            "parameters": self.model.num_parameters(),
            "max_context": limit if isinstance(limit, int) and 0 < limit < 2**32 else None,
            "sha256": digest.hexdigest(),
        }

    def tokenize(self, data: bytes) -> bytes:
        """The text's tokens as 32-bit integers."""
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            _warn(f"the text is not UTF-8 at byte {error.start}; every such byte is read as U+FFFD")
            text = data.decode(errors="replace")
        pieces, tokens = list(_pieces(text)), array("I")
        for start in range(0, len(pieces), _PIECES):
            for ids in self.tokenizer(pieces[start:][:_PIECES], add_special_tokens=False, verbose=False)["input_ids"]:
                tokens.extend(ids)
        if (top := max(tokens, default=0)) >= (known := self.model.get_input_embeddings().weight.shape[0]):
            raise RunError(f"the tokenizer of {self.name} gives the token {top}, and its model knows only {known}")
        return tokens.tobytes()


def _pieces(text: str) -> Iterator[str]:
    """Cut after a line's end, where there is one."""
    start = 0
    while start < len(text):
        limit = start + _PIECE
        end = (text.rfind("\n", start, limit) + 1 or limit) if limit < len(text) else limit
        yield text[start:end]
        start = end
