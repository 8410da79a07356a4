"""ReLoRA: LoRA adapters that are merged into the weights and started afresh at each of the recipe's resets.

    python examples/relora.py distilbert/distilgpt2 book.txt

`recipe run relora_fp16 --model ... --lora 8` does the same with checkpoints and a report.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from recipe_optim import RecipeOptimizer
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--cycle", type=int, default=100)
parser.add_argument("--out", default="relora-model")
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
# Most CPUs are slow at fp16. The recipe serves either type.
dtype = torch.float16 if device == "cuda" else torch.float32
tokenizer = AutoTokenizer.from_pretrained(args.model)
windows = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False)).unfold(0, 32, 1)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).to(device).train()

schedule = {"cycle": args.cycle, "restart_warmup": args.cycle // 10}
opt = RecipeOptimizer(model, "relora_fp16", steps=args.steps, reset={"every": args.cycle}, schedule=schedule)

# The recipe's clock counts every call, so it equals `step`, and its resets fall on the merges.
for step in range(args.steps):
    if step > 0 and step % args.cycle == 0:
        with torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, LoraLayer):
                    layer.get_base_layer().weight += layer.get_delta_weight("default")
                    layer.reset_lora_parameters("default", True)
    batch = windows[torch.randint(len(windows), (8,))].to(device)
    loss = model(input_ids=batch, labels=batch).loss
    opt.scale(loss).backward()
    opt.step()
    opt.zero_grad()
    if step % 10 == 0:
        print(f"step {step}  loss {loss.item():.3f}  reset {opt.stats().reset}")

model.merge_and_unload().save_pretrained(args.out)
tokenizer.save_pretrained(args.out)
