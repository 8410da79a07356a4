"""The PyTorch side of `recipe run --model`."""
