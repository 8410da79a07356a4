"""LoRA on bitsandbytes' models, and Trainer's subclasses, with the real packages."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from commands import TEXT, Desk, save_model
from frameworks import DEVICE, as_on_a_gpu, forget_accelerate, isolated_accelerate
from recipe_optim.integrations.transformers import use_recipe
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(bitsandbytes|torch|peft|trl)", "ignore::FutureWarning")
LINES = TEXT.splitlines()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("base", "llama", context=64, hidden=64)
    with isolated_accelerate():
        yield


def quantized(bits, dtype):
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, dtype=dtype, device_map={"": DEVICE}
    )


def tokenizer():
    found = AutoTokenizer.from_pretrained("base")
    found.pad_token = found.eos_token = found.convert_ids_to_tokens(0)
    return found


def arguments(kind, **settings):
    forget_accelerate()
    torch.manual_seed(0)
    usual = {"max_steps": 6, "learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 1, "bf16": False}
    quiet = {"logging_steps": 1, "save_steps": 3, "disable_tqdm": True, "report_to": "none"}
    return kind("run", use_cpu=DEVICE == "cpu", per_device_train_batch_size=2, **usual | quiet | settings)


def assert_one_line_suffices(build, tolerance):
    """The run with the line follows the one without, and resumes exactly."""
    runs = []
    for has_line, checkpoint in [(False, None), (True, None), (True, "run/checkpoint-3")]:
        trainer = build()
        as_on_a_gpu(trainer.accelerator)
        if has_line:
            use_recipe(trainer)
        trainer.train(checkpoint)
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        runs.append((losses, [p for p in trainer.model.parameters() if p.requires_grad]))
    assert runs[1][0] == pytest.approx(runs[0][0], rel=tolerance)
    assert trainer.optimizer.optimizer.stats().applied >= 2
    torch.testing.assert_close(runs[2][1], runs[1][1], rtol=0, atol=0)


@pytest.mark.parametrize(("bits", "half"), [(4, "bf16"), (4, "fp16"), (8, "bf16"), (8, "fp16")])
def test_qlora_under_sft_trainer(bits, half):
    def build():
        args = arguments(trl.SFTConfig, gradient_checkpointing=True, **{half: True})
        model = quantized(bits, torch.bfloat16 if half == "bf16" else torch.float32)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
        data = datasets.Dataset.from_dict({"text": LINES[:16]})
        trainer = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer())
        # TRL makes the adapters bf16, which a GradScaler refuses.
        for p in model.parameters():
            p.data = p.data.float() if p.requires_grad and half == "fp16" else p.data
        return trainer

    assert_one_line_suffices(build, 5e-3)


def test_dpo_trainer():
    def build():
        args = arguments(trl.DPOConfig)
        data = datasets.Dataset.from_dict({"prompt": LINES[:16], "chosen": ["pan"] * 16, "rejected": ["hot"] * 16})
        return trl.DPOTrainer("base", args=args, train_dataset=data, processing_class=tokenizer())

    assert_one_line_suffices(build, 1e-3)


def test_seq2seq_trainer():
    def build():
        args = arguments(transformers.Seq2SeqTrainingArguments, optim="adafactor")
        config = transformers.T5Config(
            vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
        data = [{"input_ids": row, "labels": row.flip(0)} for row in torch.randint(20, (16, 5))]
        return transformers.Seq2SeqTrainer(transformers.T5ForConditionalGeneration(config), args, train_dataset=data)

    assert_one_line_suffices(build, 1e-4)


@pytest.mark.parametrize(("bits", "recipe"), [(4, "adam_bf16"), (8, "adam_fp16"), (None, "adam_fp32")])
def test_the_command_saves_an_adapter_that_peft_opens(tmp_path, bits, recipe):
    desk, dtype = Desk(tmp_path), {4: torch.bfloat16, 8: torch.float16, None: torch.float32}[bits]
    (tmp_path / "text.txt").write_text(TEXT)
    (quantized(bits, dtype) if bits else AutoModelForCausalLM.from_pretrained("base")).save_pretrained("small")
    tokenizer().save_pretrained("small")
    flags = f"{recipe} --model small --data text.txt --steps 4 --batch 2 --context 16 --set schedule=false"
    if bits == 4:
        desk.refused(flags, 2, "Add --lora")
    desk.run(f"{flags} --lora 2 --out a --stop-after 2")
    summary = desk.run(f"{flags} --out a --resume")
    assert summary["validations"][-1]["loss"] < summary["validations"][0]["loss"]

    model = peft.AutoPeftModelForCausalLM.from_pretrained("a/model/adapter", dtype=dtype)
    trained = load_file("a/checkpoint.safetensors")
    name = "model.layers.1.mlp.up_proj.lora_B.default.weight"
    assert torch.equal(model.get_parameter(f"base_model.model.{name}").float(), trained[f"model/{name}"].float())
    assert trained[f"model/{name}"].any()
