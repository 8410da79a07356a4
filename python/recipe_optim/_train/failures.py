"""Exceptions as the command's messages."""

from ..errors import DeviceError, ParameterError, RecipeError


class RunError(Exception):
    """A failure whose message says it all."""


class UsageError(RunError):
    """The command line asks for something that cannot be done."""


def is_usage(error: Exception) -> bool:
    return isinstance(error, UsageError | RecipeError)


def explain(error: Exception) -> str:
    message = str(error).strip()
    if isinstance(error, RunError | RecipeError | ParameterError | DeviceError):
        return message
    if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "transformers", "peft"):
        return f"this run needs the Python package `{error.name}`\n  help: run `pip install {error.name}`"
    if "out of memory" in message or "can't allocate memory" in message:
        message += "\n  help: a smaller --batch needs less, also with --resume, and so do --lora and --shard"
    elif "deterministic" in message:
        message += "\n  help: --inexact allows it, but a resumed run may then differ in its last bits"
    return f"{type(error).__name__}: {message}"
