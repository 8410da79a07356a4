"""Trains a small classifier with Lightning, under fp16 autocast."""

import lightning
import torch
from recipe_optim import RecipeOptimizer
from recipe_optim.integrations.lightning import RecipePrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        loss = nn.functional.cross_entropy(self.net(points), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> RecipeOptimizer:
        return RecipeOptimizer(self, "adam_fp16", steps=int(self.trainer.estimated_stepping_batches), lr=0.03)

    def on_train_epoch_end(self) -> None:
        loss, norm, lr = (self.trainer.callback_metrics[key] for key in ("loss", "recipe/grad_norm", "recipe/lr"))
        print(f"loss {loss:.3f}  norm {norm:.3f}  lr {lr:.1e}")


def main() -> None:
    torch.manual_seed(0)
    points = torch.randn(2560, 2)
    in_circle = (points.norm(dim=-1) < 1.2).long()

    trainer = lightning.Trainer(
        plugins=RecipePrecision("16-mixed"),  # In place of precision="16-mixed" and gradient_clip_val.
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=1,
        max_epochs=5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(TensorDataset(points, in_circle), batch_size=64, shuffle=True))


if __name__ == "__main__":
    main()
