"""Takes a step: notices changes, binds the native step to torch's memory, and runs it."""
