"""Compares the GPT-2 example's tokens and logits with those of transformers, which must also load what it saves."""

import argparse
import importlib.util
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from records import SKIPPED  # first: it skips the test if there is no PyTorch

# isort: split
import torch
from safetensors import safe_open

TOLERANCE = 1e-3

TEXTS = {
    "logits": "The ferry left at dawn, and by noon we'd crossed 42 miles of open water. The captain, a naïve man of "
    "sixty, said that he had never seen the strait so calm.\n\nNobody on board believed him.",
    "empty": "",
    "contractions": "I'm sure they've DON'T 'tis o'clock we'll ''s it’s",
    "spaces": "  a  b\t\tc \n d\r\n\r\n\u00a0e\u3000 f\u2028\u0085g\u180e\u180e \u200bh\x1c\x1f \x00\x7f   ",
    "numbers": "3.14159 1,000,000 x2y ²³ ½ Ⅷ ٣٤ 1e-5",
    "scripts": "Größe déjà e\u0301 Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते สวัสดี",
    "emoji": "🙂 👩\u200d👩\u200d👧 🇳🇴 ✓\ufe0f 𝔘 \ufeff",
    "end of text": "a<|endoftext|>b <|endoftext|> <|endoftext|><|endoftext|><|endoftext",
    "long words": "a" * 100_001 + " " * 100_001 + "ab" * 50_000 + "=" * 999,
}


def make_texts() -> dict[str, str]:
    root = Path(__file__).parents[2]
    sources = sorted([*root.glob("docs/*.md"), *root.glob("engine/*.cpp")])
    characters = sorted(set("".join(TEXTS.values())))
    return TEXTS | {
        "sources": "".join(path.read_text("utf-8") for path in sources),
        "shuffled": "".join(random.Random(0).choices(characters, k=50_000)),
    }


def compare(model: Path, work: Path, texts: dict[str, str]) -> bool:
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=sys.maxsize)
    with safe_open(work / "results.safetensors", "pt") as file:
        tokens = {name: file.get_tensor(f"tokens/{name}") for name in texts}
        logits, decoded = file.get_tensor("logits"), file.metadata()
    wrong = [name for name, x in texts.items() if tokens[name].tolist() != tokenizer.encode(x) or decoded[name] != x]
    print(f"{sum(map(len, tokens.values()))} tokens in {len(texts)} texts; those that differ: {wrong}")

    with torch.no_grad():
        wanted, resaved = (
            GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)(tokens["logits"][None]).logits
            for folder in (model, work / "saved")
        )
    gap, saved_gap = (logits - wanted).abs().max(), (resaved - wanted).abs().max()
    print(f"logits {list(logits.shape)} differ by at most {gap:.2g}; with the weights ferry saved, by {saved_gap:.2g}")
    return not wrong and logits.shape == wanted.shape and gap <= TOLERANCE and saved_gap <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the path of gpt2_logits")
    parser.add_argument("model", type=Path, help="a folder with the files of openai-community/gpt2")
    parser.add_argument("--device", default="cpu", help="where ferry runs, such as cpu or cuda:0")
    options = parser.parse_args()
    if not (options.model / "model.safetensors").exists() or not importlib.util.find_spec("transformers"):
        print(f"skipped: it needs transformers, and openai-community/gpt2 in {options.model}")
        return SKIPPED

    with tempfile.TemporaryDirectory() as folder:
        work, texts = Path(folder), make_texts()
        (work / "texts").mkdir()
        for name, text in texts.items():
            (work / "texts" / name).write_bytes(text.encode())
        status = subprocess.run([options.program.absolute(), options.model, work, options.device]).returncode
        return status or (0 if compare(options.model, work, texts) else 1)


if __name__ == "__main__":
    sys.exit(main())
