"""What a compiled step spends on checking that its graph still holds, for peft's LoRA on Llama.

    python -m benchmarks.lora

The check is timed between steps, as it runs in training, when the caches hold none of it.
"""

import statistics
import time

import peft
import torch
import transformers

from functrain import functional
from functrain.functional.compiler.graphs import Graph

# The layers, their width, and the shape of a batch.
SIZES = [(1, 32, (2, 16)), (2, 128, (8, 64)), (4, 256, (8, 64))]


def timed(function, seconds):
    def wrapper(*arguments):
        began = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - began)
        return result

    return wrapper


def main():
    torch.set_num_threads(1)
    checks = []
    Graph.inputs = timed(Graph.inputs, checks)
    print(f"{'layers':>7}{'width':>7}{'batch':>10}{'step, ms':>10}{'check, µs':>11}{'share':>8}")
    for layers, width, shape in SIZES:
        config = transformers.LlamaConfig(
            vocab_size=512,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
        )
        lora = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).train()
        optimizer, ids, steps = functional.adamw(), torch.randint(512, shape), []
        step = functional.train_step(
            model, lambda model, ids: model(ids, labels=ids).loss, optimizer, compile=True
        )
        step, carry = timed(step, steps), functional.init(model, optimizer, seed=0)
        for _ in range(110):
            carry, _ = step(carry, ids, 1e-3)
        whole, check = statistics.median(steps[-100:]), statistics.median(checks[-100:])
        print(
            f"{layers:7}{width:7}{shape!s:>10}{whole * 1e3:10.2f}{check * 1e6:11.0f}"
            f"{check / whole:8.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
