"""Trains a tiny GPT-2 on the bytes of this file with Hugging Face's Trainer."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from recipe_optim.integrations.transformers import use_recipe
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def main() -> None:
    set_seed(0)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 32, 4)
    dataset = [{"input_ids": window, "labels": window} for window in windows]
    config = GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)

    with TemporaryDirectory() as folder:
        # The optimizer, its rate and schedule, and the clipping are not set here: they are in the recipe.
        args = TrainingArguments(
            folder,
            max_steps=60,
            fp16=torch.cuda.is_available(),
            logging_steps=5,
            logging_nan_inf_filter=False,  # The filter waits for the device at every step.
            disable_tqdm=True,
        )
        trainer = Trainer(GPT2LMHeadModel(config), args, train_dataset=dataset)
        use_recipe(trainer, "adam_fp16", lr=0.01)
        trainer.train()


if __name__ == "__main__":
    main()
