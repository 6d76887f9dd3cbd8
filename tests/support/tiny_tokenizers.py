"""Small tokenizers of each kind that checkpoints bring, written as a model's folder."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

KINDS = ("byte-level", "sentencepiece", "sentencepiece-no-prefix", "metaspace")
END, USER = "<|end|>", "<|user|>"
_TEXTS = ["the quick brown fox jumps over the lazy dog", "hello world, hello again", "héllo 世界 世界 🦜"] * 3


def write_tokenizer(folder, kind="byte-level"):
    backend = _byte_level() if kind == "byte-level" else _sentencepiece(kind)
    backend.add_special_tokens([END, USER])
    backend.add_tokens([AddedToken("    ", normalized=False)])
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return backend


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_TEXTS, trainer)
    return backend


def _sentencepiece(kind):
    has_bytes = kind != "metaspace"
    merges = [("▁", "▁"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "he"), ("l", "l"), ("世", "界")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256 * has_bytes))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz世界\ufffd", *("".join(pair) for pair in merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=has_bytes))
    if kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
        return backend
    encoding = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "sentencepiece":
        encoding.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return backend
