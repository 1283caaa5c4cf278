import json
import os
import subprocess
import sys

import pytest

import ferry

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    ferry.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def devices(device):
    count = 4 if device == "cpu" else ferry.cuda.device_count()
    return [f"{device}:{i % count}" for i in range(4)]


@pytest.fixture
def in_new_python(tmp_path):
    """Runs code in a process of its own, which must end well and print no error, and gives what it printed."""

    def run(code):
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


@pytest.fixture
def tiny_decoder(tmp_path):
    """The folder of a model whose tokens are ASCII codes. Id 1 starts a turn of a chat, and id 2 ends one."""
    folder = tmp_path / "tiny"
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = {"model_type": "llama", "num_attention_heads": 2, "initializer_range": 0.3, **sizes}
    ferry.models.CausalLM(config).save_pretrained(folder)
    special = {1: "<|im_start|>", 2: "<|im_end|>"}
    tokenizer = {
        "model": {"type": "BPE", "merges": [], "vocab": {special.get(i, chr(i)): i for i in range(128)}},
        "decoder": {"type": "Fuse"},
        "added_tokens": [
            {"id": i, "content": text, "special": True, "normalized": False} for i, text in special.items()
        ],
    }
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special[2], "chat_template": template}))
    return folder
