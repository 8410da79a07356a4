"""Trains a small classifier under fp16 autocast, without a GradScaler, clip_grad_norm_ or a scheduler."""

import torch
from recipe_optim import RecipeOptimizer
from torch import nn

STEPS = 200


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    points = torch.randn(STEPS, 64, 2, device=device)
    in_circle = (points.norm(dim=-1) < 1.2).long()

    model = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2)).to(device)
    optimizer = RecipeOptimizer(model, "adam_fp16", steps=STEPS, lr=0.03)

    for step in range(STEPS):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(points[step]), in_circle[step])
        optimizer.scale(loss).backward()
        optimizer.step()  # Unscales, checks, clips, updates, and moves the scale and the schedule on.
        optimizer.zero_grad()

        if step % 50 == 0 or step == STEPS - 1:
            stats = optimizer.stats()  # This waits for the device, so it is not done at every step.
            print(f"loss {loss.item():.3f}  norm {stats.grad_norm:.3f}  lr {stats.lr:.1e}  scale {stats.scale:.0f}")


if __name__ == "__main__":
    main()
