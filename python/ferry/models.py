"""Models and tokenizers as the Hugging Face hub publishes them. Each is loaded by a hub name, or from a folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from . import _core
from ._arguments import DeviceLike, Path
from ._core import Group, Tensor
from .nn.native import Native

__all__ = ["Bert", "CausalLM", "Pretrained", "ResNet", "Tokenizer", "Vit", "fetch"]


def fetch(model: Path, revision: str = "main", weights: bool = True) -> str:
    """The folder of a model. What ferry reads of a hub name is downloaded, unless the hub's cache has it."""
    return _core.fetch(os.fspath(model), revision, weights)


class Pretrained(Native):
    """A model whose tensors have their published names. Made from a config, it has random weights."""

    _kind: ClassVar[Any]

    def __init__(self, config: Mapping[str, Any]) -> None:
        import json

        self._attach(self._kind.make(json.dumps(config)))

    @classmethod
    def from_pretrained(
        cls,
        model: Path,
        *,
        device: DeviceLike | None = None,
        dtype: _core.dtype = _core.dtype.float32,
        tensor_parallel: Group | None = None,
        fully_sharded: Group | None = None,
    ) -> Self:
        """In evaluation mode. With one of the two groups, each rank reads only its own share of the files."""
        options = _core.ModelOptions(
            None if device is None else _core.device(device), dtype, tensor_parallel, fully_sharded
        )
        fetch(model)  # here Ctrl-C can end the download
        self = cls.__new__(cls)
        self._attach(cls._kind.load(os.fspath(model), options))
        return self

    def save_pretrained(self, folder: Path, overwrite: bool = False) -> None:
        """Writes a folder that transformers loads. On a group every process calls it."""
        self._native.save(os.fspath(folder), overwrite)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of its config.json."""
        import json

        return json.loads(self._native.config())

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} cannot be copied; load it again, or use save_pretrained")


class CausalLM(Pretrained):
    """The decoder that the config's `model_type` names. A LoRA adapter loads together with its base model."""

    _kind = _core.CausalLM

    def forward(self, input_ids: Tensor, document_offsets: Tensor | None = None) -> Tensor:
        """The logits for [batch, length]. With the starts of documents, a token sees only its own."""
        return self._native.head(self.hidden_states(input_ids, document_offsets))

    def hidden_states(self, input_ids: Tensor, document_offsets: Tensor | None = None) -> Tensor:
        return self._native.hidden_states(input_ids, document_offsets)

    def generate(
        self,
        prompts: Sequence[Sequence[int]] | Tensor,
        max_new_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        eos_token_ids: Sequence[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> list[list[int]]:
        """The new tokens for each prompt. It takes the likeliest, unless `temperature`, `top_k` or `top_p` is given.

        `on_token(prompt, token)` sees each token as it comes, with the number of its prompt.
        """
        listed = prompts.tolist() if isinstance(prompts, Tensor) else prompts
        choosing = temperature, top_k, top_p, repetition_penalty
        return self._native.generate(listed, max_new_tokens, *choosing, eos_token_ids, on_token)

    def add_lora(self, r: int = 8, alpha: float = 8, dropout: float = 0, target_modules: Sequence[str] = ()) -> None:
        """Freezes the weights, and gives adapters to the projections whose names end so, by default to all."""
        self._native.add_lora(r, alpha, dropout, target_modules)
        self._attach(self._native)

    def merge_lora(self) -> None:
        """Adds each adapter's update to its weight, and drops the adapter."""
        self._native.merge_lora()
        self._attach(self._native)

    def load_adapter(self, folder: Path) -> None:
        self._native.load_adapter(os.fspath(folder))
        self._attach(self._native)

    def save_adapter(self, folder: Path, overwrite: bool = False) -> None:
        """Writes the adapters alone, in PEFT's files."""
        self._native.save_adapter(os.fspath(folder), overwrite)


class Bert(Pretrained):
    """BERT, with the head that its config's `architectures` names. A mask is zero for padding."""

    _kind = _core.Bert

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self._native.forward(input_ids, attention_mask, token_type_ids)

    def hidden_states(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        return self._native.hidden_states(input_ids, attention_mask, token_type_ids)


class _ImageClassifier(Pretrained):
    def forward(self, images: Tensor) -> Tensor:
        """The logits for normalised [batch, channels, height, width]."""
        return self._native.forward(images)

    def hidden_states(self, images: Tensor) -> Tensor:
        """For a head of your own."""
        return self._native.hidden_states(images)


class ResNet(_ImageClassifier):
    """As transformers' ResNetForImageClassification."""

    _kind = _core.ResNet


class Vit(_ImageClassifier):
    """As transformers' ViTForImageClassification."""

    _kind = _core.Vit


class Tokenizer:
    """Text to token ids and back, as a model's tokenizer.json says. Any number of threads may use one at once."""

    def __init__(self, path: Path) -> None:
        """From a model's folder, or from a tokenizer.json."""
        self._path = os.fspath(path)
        self._native = native = _core.Tokenizer.load(self._path)
        self._chat: _core.ChatFormat | None = None
        self.vocab_size = native.vocab_size()
        self.bos_token_id, self.eos_token_id = native.bos_token_id(), native.eos_token_id()
        self.pad_token_id = native.pad_token_id()

    @classmethod
    def from_pretrained(cls, model: Path) -> Self:
        return cls(fetch(model, weights=False))

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False) -> list[int]:
        """Set `split_special_tokens` for text that must not steer the model."""
        return self._native.encode(text, add_special_tokens, split_special_tokens)

    def decode(self, ids: Sequence[int] | Tensor, skip_special_tokens: bool = True) -> str:
        return self._native.decode(ids.tolist() if isinstance(ids, Tensor) else ids, skip_special_tokens)

    def token_to_id(self, token: str) -> int | None:
        return self._native.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        return self._native.id_to_token(id)

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        enable_thinking: bool | None = None,
    ) -> Any:
        """The ids, or the text, of messages with a "role" and a "content", as the model saw them in training."""
        if any(message.get("tool_calls") for message in messages):
            raise _core.Error('apply_chat_template: a message has "tool_calls", which ferry cannot lay out')
        self._chat = self._chat or _core.ChatFormat.load(self._path)
        turns = [(message["role"], message["content"]) for message in messages]
        text = self._chat.render(turns, add_generation_prompt, enable_thinking)
        return self.encode(text, add_special_tokens=False) if tokenize else text
