"""What quantisation costs: perplexity, and KL divergence from transformers in float32, on real text.

The default text is the Python Software Foundation's language reference, as this Python's `help()` has it.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.checkpoints import download_model
from lorikeet_kernels.interface import Chunk
from lorikeet_proto.shard_pb2 import Settings
from lorikeet_server.adapters.loader import AdapterLoader
from lorikeet_server.startup.loading import load_model

WINDOW = 512  # tokens that are scored together, with nothing before them
Scorer = Callable[[list[int]], Tensor]  # from tokens to the logprobs after each

# The rows of the table, without an adapter and with one.
PRECISIONS = {
    "bfloat16": Settings(),
    "int8": Settings(quantize="int8"),
    "int4": Settings(quantize="int4"),
    "int8 KV cache": Settings(int8_cache=True),
}
ADAPTER_PRECISIONS = {
    "bfloat16": Settings(),
    "int8 adapter": Settings(int8_adapters=True),
    "int8 weights, adapter and KV cache": Settings(quantize="int8", int8_adapters=True, int8_cache=True),
}


def folder_of(model: str) -> str:
    return model if Path(model).is_dir() else str(download_model(model))


def load(folder: str, precision: Settings, adapter: Path | None) -> Scorer:
    settings = Settings(model_folder=folder, dtype="bfloat16", device="cpu", kernels="cpu", shards=1)
    settings.MergeFrom(Settings(cache_tokens=WINDOW, batch_size=1))
    settings.MergeFrom(precision)
    model = load_model(settings)
    loader = AdapterLoader(model.partition, model.backend, model.folder)
    packed = loader.load(adapter, sys.maxsize).packed if adapter else None

    def logprobs_of(tokens: list[int]) -> Tensor:
        chunk = Chunk(tokens, 0, range(model.info.block_count), packed, len(tokens))
        return model.compiled.forward([chunk])[:, : model.info.vocab_size].log_softmax(1)

    return logprobs_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--original", help="of a --model that comes quantised: the one to compare it with")
    parser.add_argument("--adapter", type=Path, help="a folder; the comparison is then with PEFT")
    parser.add_argument("--text", type=Path, help="by default, the language reference that comes with Python")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, spread over the text")
    options = parser.parse_args()

    folder, original = folder_of(options.model), folder_of(options.original or options.model)
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(original)(text, add_special_tokens=False, verbose=False).input_ids
    if options.windows < 1:
        parser.error("--windows must be at least 1")
    if len(tokens) < options.windows * WINDOW:
        parser.error(f"the text has only {len(tokens) // WINDOW} windows; lower --windows")
    judge: torch.nn.Module = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    precisions = {"as it comes": Settings()} if options.original else PRECISIONS
    if options.adapter:
        judge, precisions = PeftModel.from_pretrained(judge, options.adapter), ADAPTER_PRECISIONS
    models = {name: load(folder, precision, options.adapter) for name, precision in precisions.items()}

    # For each: the means of the surprise, the divergence and the agreement on the likeliest token.
    means = {name: torch.zeros(3, dtype=torch.float64) for name in ("float32", *models)}
    for index in range(options.windows):
        window = tokens[index * (len(tokens) // options.windows) :][:WINDOW]
        with torch.inference_mode():
            truth = judge(torch.tensor([window[:-1]])).logits[0].log_softmax(1)
        for name, sums in means.items():
            found = models[name](window[:-1]) if name in models else truth
            surprise = -found[range(WINDOW - 1), window[1:]]
            divergence = (truth.exp() * (truth - found)).sum(1)
            agreement = (found.argmax(1) == truth.argmax(1)).float()
            sums += torch.stack([surprise, divergence, agreement]).mean(1) / options.windows

    print("| Precision | Perplexity | Change | KL divergence | Same likeliest token |\n|---|---|---|---|---|")
    for name, (loss, kl, same) in ((name, sums.tolist()) for name, sums in means.items()):
        change = math.exp(loss - float(means["float32"][0])) - 1
        print(f"| {name} | {math.exp(loss):.3f} | {change:+.2%} | {kl:.4f} | {same:.1%} |")


if __name__ == "__main__":
    main()
