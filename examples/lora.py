"""Fine-tune a language model with peft's LoRA, in small checkpoints. Run it again to resume."""

import argparse
import math

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_language_model import datasets

import functrain as ft
from functrain import policies, schedules

LOSS = ft.Monitor("loss", mode="min")


def per_sample(model, batch):
    tokens = batch["input_ids"]
    logits = model(input_ids=tokens).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
    )
    return {"loss": losses.view(len(tokens), -1).mean(1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--folder", default="runs/lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--period", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--validation-samples", type=int, default=32)
    args = parser.parse_args()

    train, validation = datasets(AutoTokenizer.from_pretrained(args.model), args.validation_samples)
    validation = DataLoader(validation, args.batch_size)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora).train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    step = ft.train_step(model, lambda *both: per_sample(*both)["loss"].mean(), optimizer)

    period = ft.every(steps=args.period)
    rate = schedules.warmup_cosine(peak=3e-3, warmup_fraction=0.1, total_steps=args.steps)
    policy = ft.chain(
        policies.follow_schedule(rate),
        policies.stop_on_nonfinite(),
        policies.evaluate(period),
        policies.keep_top_k(LOSS),
        policies.keep_latest(period),
        policies.stop_after(steps=args.steps),
    )
    with ft.Runner(
        policy,
        args.folder,
        # In place of the model, so that the frozen 328 MB stay out of the checkpoints.
        objects={"model": ft.trainable(model), "optimizer": optimizer},
        evaluate=lambda: ft.mean_metrics(model, validation, per_sample),
        # Each checkpoint also gets the adapter in peft's own format.
        export=lambda folder, state: model.save_pretrained(folder, save_embedding_layers=False),
        config=args,
    ) as runner:
        state = ft.fit(runner, DataLoader(train, args.batch_size, shuffle=True), step)

    base = AutoModelForCausalLM.from_pretrained(args.model)
    before = ft.mean_metrics(base, validation, per_sample)["loss"]
    adapter = runner.folder / "checkpoints" / state.best["loss"].checkpoint / "export"
    after = ft.mean_metrics(PeftModel.from_pretrained(base, adapter), validation, per_sample)[
        "loss"
    ]
    print(f"Perplexity: {math.exp(before):.2f} before, {math.exp(after):.2f} with {adapter}")


if __name__ == "__main__":
    main()
