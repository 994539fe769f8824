"""Fine-tune a language model on Python's own help pages, under a policy. Run it again to resume."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from hosted_policy import build_policy
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import functrain as ft
from functrain.integrations.transformers import PolicyCallback

LENGTH = 64


def datasets(tokenizer, validation_samples):
    """Blocks of tokens. Pages repeat each other, so each paragraph is used once."""
    pages = (topics[name] for name in sorted(topics))
    paragraphs = list(
        dict.fromkeys(" ".join(p.split()) for page in pages for p in page.split("\n\n"))
    )

    def blocks(texts):
        tokens = torch.tensor(tokenizer("\n".join(texts), verbose=False)["input_ids"])
        rows = tokens.unfold(0, LENGTH, LENGTH)
        return [{"input_ids": row, "labels": row} for row in rows]

    split = len(paragraphs) * 9 // 10
    return blocks(paragraphs[:split]), blocks(paragraphs[split:])[:validation_samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--folder", default="runs/transformers-help")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--validation-samples", type=int, default=32)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    train, validation = datasets(tokenizer, args.validation_samples)
    policy = build_policy("eval_loss", steps=args.steps, peak=1e-4, period=ft.every(steps=10))
    callback = PolicyCallback(policy, args.folder, config=args)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            args.folder,
            max_steps=args.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=train,
        eval_dataset=validation,
        processing_class=tokenizer,
        callbacks=[callback],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=callback.latest_checkpoint())

    best = AutoModelForCausalLM.from_pretrained(callback.best_checkpoint())
    after = Trainer(best, trainer.args, eval_dataset=validation).evaluate()["eval_loss"]
    print(
        f"Perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} at the best checkpoint"
    )


if __name__ == "__main__":
    main()
