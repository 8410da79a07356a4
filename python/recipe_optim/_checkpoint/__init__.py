"""State dicts: this package's own, torch.optim's and GradScaler's. `docs/pytorch.md` has the format."""
