"""Finds C functions in the libraries that torch has loaded."""

import ctypes
import os

import torch


def address_of(function: str) -> int:
    """A function's address, or 0 if there is none of that name."""
    # Except on Windows, the search takes in the libraries that this one links to.
    library = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__)
    return ctypes.cast(getattr(library, function, None) or 0, ctypes.c_void_p).value or 0
