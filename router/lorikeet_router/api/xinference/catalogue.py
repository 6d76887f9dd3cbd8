"""Xinference's names for models of the families that Lorikeet serves, and their repositories on the hub."""

from lorikeet_router.errors import InvalidRequestError

_QWEN_2_5, _CODER = "0.5 1.5 3 7 14 32 72", "0.5 1.5 3 7 14 32"
# Each name's repository, with {} for the size, and its sizes in billions. The first is the default.
_CATALOGUE = {
    "phi-1.5": ("microsoft/phi-1_5", "1.3"),
    "phi-2": ("microsoft/phi-2", "2"),
    "phi-3-mini-4k-instruct": ("microsoft/Phi-3-mini-4k-instruct", "4"),
    "phi-3-mini-128k-instruct": ("microsoft/Phi-3-mini-128k-instruct", "4"),
    "gpt-2": ("openai-community/gpt2", "1.5"),
    "gemma-2-it": ("google/gemma-2-{}b-it", "2 9 27"),
    "gemma-3-1b-it": ("google/gemma-3-1b-it", "1"),
    "llama-2": ("meta-llama/Llama-2-{}b-hf", "7 13 70"),
    "llama-2-chat": ("meta-llama/Llama-2-{}b-chat-hf", "7 13 70"),
    "llama-3": ("meta-llama/Meta-Llama-3-{}B", "8 70"),
    "llama-3-instruct": ("meta-llama/Meta-Llama-3-{}B-Instruct", "8 70"),
    "llama-3.1": ("meta-llama/Meta-Llama-3.1-{}B", "8 70 405"),
    "llama-3.1-instruct": ("meta-llama/Meta-Llama-3.1-{}B-Instruct", "8 70 405"),
    "llama-3.3-instruct": ("meta-llama/Llama-3.3-70B-Instruct", "70"),
    "code-llama": ("TheBloke/CodeLlama-{}B-fp16", "7 13 34"),
    "code-llama-python": ("TheBloke/CodeLlama-{}B-Python-fp16", "7 13 34"),
    "code-llama-instruct": ("codellama/CodeLlama-{}b-Instruct-hf", "7 13 34"),
    "mistral-v0.1": ("mistralai/Mistral-7B-v0.1", "7"),
    **{f"mistral-instruct-v0.{n}": (f"mistralai/Mistral-7B-Instruct-v0.{n}", "7") for n in (1, 2, 3)},
    "mistral-nemo-instruct": ("mistralai/Mistral-Nemo-Instruct-2407", "12"),
    "mistral-large-instruct": ("mistralai/Mistral-Large-Instruct-2407", "123"),
    "codestral-v0.1": ("mistralai/Codestral-22B-v0.1", "22"),
    "openhermes-2.5": ("teknium/OpenHermes-2.5-Mistral-7B", "7"),
    "qwen1.5-chat": ("Qwen/Qwen1.5-{}B-Chat", "0.5 1.8 4 7 14 32 72 110"),
    "codeqwen1.5": ("Qwen/CodeQwen1.5-7B", "7"),
    "codeqwen1.5-chat": ("Qwen/CodeQwen1.5-7B-Chat", "7"),
    "qwen2-instruct": ("Qwen/Qwen2-{}B-Instruct", "0.5 1.5 7 72"),
    "qwen2.5": ("Qwen/Qwen2.5-{}B", _QWEN_2_5),
    "qwen2.5-instruct": ("Qwen/Qwen2.5-{}B-Instruct", _QWEN_2_5),
    "qwen2.5-coder": ("Qwen/Qwen2.5-Coder-{}B", _CODER),
    "qwen2.5-coder-instruct": ("Qwen/Qwen2.5-Coder-{}B-Instruct", _CODER),
    "qwen3": ("Qwen/Qwen3-{}B", "0.6 1.7 4 8 14 32"),
    "qwq-32b": ("Qwen/QwQ-32B", "32"),
    "qwq-32b-preview": ("Qwen/QwQ-32B-Preview", "32"),
    "deepseek": ("deepseek-ai/deepseek-llm-{}b-base", "7 67"),
    "deepseek-chat": ("deepseek-ai/deepseek-llm-{}b-chat", "7 67"),
    "deepseek-coder": ("deepseek-ai/deepseek-coder-{}b-base", "1.3 6.7 33"),
    "deepseek-coder-instruct": ("deepseek-ai/deepseek-coder-{}b-instruct", "1.3 6.7 33"),
    "deepseek-r1-distill-llama": ("deepseek-ai/DeepSeek-R1-Distill-Llama-{}B", "8 70"),
    "deepseek-r1-distill-qwen": ("deepseek-ai/DeepSeek-R1-Distill-Qwen-{}B", "1.5 7 14 32"),
    "deepseek-r1-0528-qwen3": ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "8"),
    "yi": ("01-ai/Yi-{}B", "6 9 34"),
    "yi-chat": ("01-ai/Yi-{}B-Chat", "6 34"),
    "yi-1.5": ("01-ai/Yi-1.5-{}B", "6 9 34"),
    "yi-1.5-chat": ("01-ai/Yi-1.5-{}B-Chat", "6 9 34"),
}


def repository(name: str, size: str | float | None) -> str:
    """Return the hub id for one of Xinference's names. It writes a size of 0.5 billion as "0_5"."""
    if name.lower() not in _CATALOGUE:
        raise InvalidRequestError(
            f"no model is known as {name[:100]!r}; give `model_name` a hub id, such as org/name, "
            f"or give `model_path` a folder. The known names are {', '.join(_CATALOGUE)}"
        )
    template, listed = _CATALOGUE[name.lower()]
    sizes = listed.split()
    wanted = sizes[0] if size is None else str(size).replace("_", ".").removesuffix(".0")
    if wanted not in sizes:
        raise InvalidRequestError(
            f"`model_size_in_billions` of {name} must be {' or '.join(sizes)}; for another, give its hub id"
        )
    return template.format(wanted)
