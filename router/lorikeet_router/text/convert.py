"""Converts tokenizer.model, or vocab.json and merges.txt, to a tokenizer.json with transformers.

transformers takes seconds to import, so this runs in a helper process, and only for models without the file.
The converter sees the vocabulary and a few settings, and never a checkpoint's code.
"""

import json
import sys
import tempfile
from pathlib import Path

from lorikeet_router.text.config import TokenizerConfig, read_json

# The name that Llama 2's vocabulary, which Phi-3 shares, has inside tokenizer.model.
_LLAMA2_VOCABULARY = b"spm_model_32k_200M_charcov099995_allowWSO__v2"


def convert(paths: list[Path], config: TokenizerConfig) -> str:
    import transformers

    if config.tokenizer_class and not hasattr(transformers, config.tokenizer_class.removesuffix("Fast")):
        raise ValueError(f"transformers doesn't know the rules of {config.tokenizer_class}")
    settings = config.model_dump(include={"tokenizer_class", "legacy", "add_prefix_space"}, exclude_none=True)
    model = read_json(paths[0].parent / "config.json")
    model = {key: model[key] for key in ("model_type", "tokenizer_class") if model.get(key)}
    loader = transformers.AutoTokenizer.from_pretrained
    if paths[0].name == "tokenizer.model":
        # These models' published files put a space after added tokens, though they say `legacy: false`.
        if _LLAMA2_VOCABULARY in paths[0].read_bytes():
            settings["legacy"] = True
        # The generic class follows the file's own rules. Only Llama's class can switch the prefix space off.
        if config.family in ("Gemma", None) or (
            config.family == "Llama" and config.add_prefix_space is not False
        ):
            loader = transformers.TokenizersBackend.from_pretrained
        model = {}
    elif not model:
        settings.setdefault("tokenizer_class", "GPT2Tokenizer")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in paths:
            (folder / path.name).symlink_to(path.resolve())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "config.json").write_text(json.dumps(model))
        tokenizer = loader(folder, local_files_only=True, trust_remote_code=False)
    return str(tokenizer.backend_tokenizer.to_str())


def convert_without_torch(paths: list[str], config: str) -> str:
    """The helper's entry point. transformers starts much faster if it can't import torch."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    return convert(list(map(Path, paths)), TokenizerConfig.model_validate_json(config))
