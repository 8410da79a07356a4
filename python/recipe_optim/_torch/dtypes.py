"""torch's types, and what recipes and the native module call them."""

import torch

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
#: The types that state is stored in, as the native module calls them.
ENTRY_NAMES = DTYPE_NAMES | {torch.int16: "int16", torch.int8: "int8", torch.uint8: "uint8"}
DTYPES = {name: dtype for dtype, name in ENTRY_NAMES.items()}
HALVES = (torch.bfloat16, torch.float16)
