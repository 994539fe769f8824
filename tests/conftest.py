import gc
import os
import subprocess
import sys

import pytest

# Tests run two at a time on small machines, and their subprocesses inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Otherwise `datasets` reports even a load of local files to its makers.
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# And bitsandbytes asks the hub for kernels as it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"
# Trackers stay on this machine, and send their makers no usage or errors.
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# No client of AWS asks a metadata service who it is.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def small_heap():
    """Each run looks through the heap once, where the frameworks have put millions of objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def distilgpt2():
    """Puts it in the hub's cache, from a process of its own, since this one is offline."""
    code = (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n"
        "for each in AutoModelForCausalLM, AutoTokenizer:\n"
        "    each.from_pretrained('distilbert/distilgpt2')"
    )
    online = os.environ | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", code], env=online, check=True)


@pytest.fixture(scope="session")
def tiny_gpt(tmp_path_factory):
    """The folder of an untrained GPT-2 with one small layer, and a tokenizer of bytes."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("tiny-gpt")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate([*alphabet, "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)
