"""Published models and tokenizers, as tiny ones with random weights."""

import os
import signal

import pytest

import ferry
from ferry import comm, models, optim
from ferry.nn import functional as F


def test_generation_takes_the_likeliest_tokens(tiny_decoder, device):
    model, tokenizer = models.CausalLM.from_pretrained(tiny_decoder, device=device), models.Tokenizer(tiny_decoder)
    prompt, seen = tokenizer.encode("hi"), []
    (reply,) = model.generate([prompt], 3, eos_token_ids=[], on_token=lambda _, token: seen.append(token))
    assert model(ferry.tensor([prompt + reply], device=device))[0, 1:-1].argmax(1).tolist() == reply == seen
    assert not model.training and model.config["vocab_size"] == tokenizer.vocab_size


def test_ctrl_c_ends_generation(tiny_decoder):
    model, handler = (
        models.CausalLM.from_pretrained(tiny_decoder),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        model.generate([[5]], 50, eos_token_ids=[], on_token=lambda *_: os.kill(os.getpid(), signal.SIGINT))
    signal.signal(signal.SIGINT, handler)


def test_a_tokenizer_lays_out_a_chat(tiny_decoder):
    tokenizer, chat = models.Tokenizer.from_pretrained(tiny_decoder), [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\na<|im_end|>\n"
    assert tokenizer.decode(ferry.tensor(tokenizer.apply_chat_template(chat))) == "user\na\n"


def test_adapters_train_and_load_again(tiny_decoder, tmp_path):
    model, ids = models.CausalLM.from_pretrained(tiny_decoder), ferry.tensor([[5, 6, 7]])
    before = model(ids)
    model.add_lora(r=2, target_modules=["q_proj"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert trained[0] is model.model.layers[0].self_attn.q_proj.lora_A.weight and len(trained) == 2
    F.cross_entropy(model(ids)[0], ids[0]).backward()
    optim.SGD(trained, lr=1).step()
    model.save_adapter(tmp_path / "adapter")
    again = models.CausalLM.from_pretrained(tmp_path / "adapter", tensor_parallel=comm.Group(["cpu:0", "cpu:1"]))
    model.merge_lora()
    assert not ferry.allclose(model(ids), before) and not any("lora" in name for name in model.state_dict())
    assert ferry.allclose(again(ids).cpu(), model(ids), atol=1e-4)


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = {"model_type": "bert", "vocab_size": 9, "max_position_embeddings": 4, "type_vocab_size": 2, **SIZES}
VIT = {"model_type": "vit", "image_size": 8, "patch_size": 4, **SIZES}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}


@pytest.mark.parametrize(("kind", "config"), [(models.Bert, BERT), (models.Vit, VIT), (models.ResNet, RESNET)])
def test_encoders_are_saved_and_loaded(kind, config, tmp_path):
    x = ferry.tensor([[1, 2, 3]]) if kind is models.Bert else ferry.randn(1, 3, 8, 8)
    model = kind(config).eval()
    model.save_pretrained(tmp_path / "model")
    again = kind.from_pretrained(tmp_path / "model")
    assert again(x).equal(model(x)) and again.hidden_states(x).equal(model.hidden_states(x))


def test_what_would_be_lost_is_named(tiny_decoder):
    decoder = ferry.models.CausalLM.from_pretrained(tiny_decoder)
    with pytest.warns(UserWarning, match="this hook will never run"):
        decoder.model.layers[0].register_forward_hook(print).remove()
    tokenizer = ferry.models.Tokenizer.from_pretrained(tiny_decoder)
    with pytest.raises(ferry.Error, match="tool_calls"):
        tokenizer.apply_chat_template([{"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}])
