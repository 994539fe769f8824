"""Stock architectures train as the module does under torch's optimizer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from functrain import functional as fn
from tests.functional.models import assert_close, assert_matches, start

LENGTHS = [9, 12, 7, 15, 9]
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def padded(length, rows=3):
    ids = torch.randint(1, 50, (rows, length))
    mask = (torch.arange(length) < length - 2 * torch.arange(rows)[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def gpt2():
    import transformers

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, **rates)
    return transformers.GPT2LMHeadModel(config), own_loss, padded


def llama_with_lora():
    import peft
    import transformers

    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **SIZES))
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(base, config), own_loss, padded


def checkpointed_llama():
    import transformers

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **SIZES))
    model.gradient_checkpointing_enable()
    return model, own_loss, padded


def bert():
    import transformers

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_hidden_layers=1, **SIZES, **rates)
    return transformers.BertForMaskedLM(config), own_loss, padded


def resnet():
    import transformers

    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(layer_type="basic", **sizes)
    )

    def draw(rows):
        return {"pixel_values": torch.randn(rows, 3, 16, 16), "labels": torch.randint(3, (rows,))}

    return model, own_loss, draw


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(16, 50)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


def lstm():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["input_ids"]).transpose(1, 2), batch["labels"])

    return Tagger(), loss_fn, padded


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.body = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True)

    def forward(self, source, padding, target):
        hidden = self.body(
            self.embed(source),
            self.embed(target),
            tgt_mask=self.body.generate_square_subsequent_mask(target.shape[1]),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return self.head(hidden)


def encoder_decoder():
    def loss_fn(model, batch):
        ids = batch["input_ids"]
        logits = model(ids, batch["attention_mask"] == 0, ids[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())

    return Translator(), loss_fn, padded


BUILDERS = [gpt2, llama_with_lora, checkpointed_llama, bert, resnet, lstm, encoder_decoder]


def assert_trains_as_under_torch(build, lengths=LENGTHS, **options):
    torch.manual_seed(0)
    model, loss_fn, draw = build()
    theirs = copy.deepcopy(model.train())
    # With a small eps, Adam would blow up the rounding in a gradient that should be 0.
    adamw = optim.AdamW(theirs.parameters(), 0.01, eps=1e-3)
    optimizer = fn.chain(fn.clip_by_global_norm(1.0), fn.adamw(eps=1e-3))
    step, carry = start(model, loss_fn, optimizer, **options)
    for batch in map(draw, lengths):
        carry, metrics = step(carry, batch, 0.01)
        adamw.zero_grad()
        loss = loss_fn(theirs, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        adamw.step()
        assert_close(metrics["loss"], loss.detach(), 1e-5)
    assert_matches(carry, theirs, 1e-5)


@pytest.mark.parametrize("build", BUILDERS)
def test_eager_steps_match_torch(build):
    assert_trains_as_under_torch(build)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("build", [llama_with_lora, encoder_decoder])
def test_traced_steps_match_torch(build, traced):
    assert_trains_as_under_torch(build, [9, 9], compile=True)
    assert len(traced) == 1


@pytest.mark.long
@pytest.mark.parametrize("build", BUILDERS)
def test_compiled_steps_match_torch_with_two_graphs_for_all_lengths(build, compiled):
    assert_trains_as_under_torch(build, compile=True)
    assert len(compiled) == 2


def test_a_frozen_base_is_held_once():
    model, loss_fn, draw = llama_with_lora()
    step, carry = start(model, loss_fn, fn.adamw(), donate=True)
    carry, _ = step(carry, draw(9), 0.1)
    shared = [n for n, p in model.named_parameters() if p.data_ptr() == carry.params[n].data_ptr()]
    assert shared == [name for name in carry.params if "lora" not in name]


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("build", [bert, llama_with_lora])
def test_per_sample_gradients_under_an_attention_mask_are_each_samples_own(build, compile):
    torch.manual_seed(0)
    model, loss_fn, draw = build()
    batch, options = draw(9), {"stacked": True, "stacked_batches": True, "compile": compile}
    stack = fn.stack([fn.init(model.train(), fn.sgd(), seed=0)] * 3)
    rows = {key: value[:, None] for key, value in batch.items()}
    _, _, grads = fn.value_and_grad(model, loss_fn, **options)(stack, rows)
    for index in range(3):
        model.zero_grad()
        loss_fn(model, {key: value[index] for key, value in rows.items()}).backward()
        expected = {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
        assert_close({name: grad[index] for name, grad in grads.items()}, expected, 1e-5)
