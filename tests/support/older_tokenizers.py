"""Small tokenizers in the formats from before tokenizer.json, written as a model's folder."""

import io
import json

import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.support.tiny_tokenizers import END, USER

FORMS = ("llama", "mistral", "gemma", "gpt2", "codegen", "qwen2")
SPACE_RUNS = [" " * length for length in range(2, 7)]
_TEXTS = [
    "the quick brown fox jumps over the lazy dog, it's 2024 and they're 100",
    "def f(x):\n    return self.x + 1024\n\n\tprint(f(x))",
    "héllo 世界 世界 🦜 hello  world",
] * 5


def write_json(path, content):
    path.write_text(json.dumps(content))


def write_older(folder, form):
    folder.mkdir(parents=True, exist_ok=True)
    if form == "gemma":
        runs = [run.replace(" ", "▁") for run in SPACE_RUNS]
        names = {
            "pad_id": 0,
            "eos_id": 1,
            "bos_id": 2,
            "unk_id": 3,
            "bos_piece": "<bos>",
            "eos_piece": "<eos>",
        }
        write_sentencepiece(folder, add_dummy_prefix=False, user_defined_symbols=[USER, "\n", *runs], **names)
        config = {"tokenizer_class": "GemmaTokenizer"}
    elif form in ("llama", "mistral"):
        size = write_sentencepiece(folder)
        config = {"tokenizer_class": "LlamaTokenizer", "legacy": form == "llama"}
        config["added_tokens_decoder"] = {size: {"content": USER, "special": True, "normalized": False}}
    else:
        size = write_merges(folder, whole_lines=form == "qwen2")
        added = [END, USER, *(SPACE_RUNS if form == "codegen" else ())]
        write_json(folder / "added_tokens.json", {token: size + at for at, token in enumerate(added)})
        kind = {"gpt2": "GPT2", "codegen": "CodeGen", "qwen2": "Qwen2"}[form]
        config = {"tokenizer_class": f"{kind}Tokenizer", "additional_special_tokens": [END, USER]}
    write_json(folder / "tokenizer_config.json", config)
    return folder


def write_sentencepiece(folder, **changes):
    """Trained as Llama's was. Returns the number of pieces."""
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 360, "byte_fallback": True, "hard_vocab_limit": False}
    settings |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    settings |= {"allow_whitespace_only_pieces": True, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXTS), model_writer=model, **settings | changes
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return len(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()))


def write_merges(folder, whole_lines=False):
    """With `whole_lines`, tokens cross the borders of GPT-2's words. Returns the number of tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not whole_lines)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    backend.train_from_iterator([*_TEXTS, *["(x", "2024", "e\u0301"] * 20], trainer)
    backend.model.save(str(folder))
    return backend.get_vocab_size()


def without_tokenizer_json(source, folder):
    for path in source.iterdir():
        if path.name != "tokenizer.json":
            (folder / path.name).symlink_to(path)
    return folder
