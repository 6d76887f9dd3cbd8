"""llama-server, from the built llama.cpp folder that BENCH_LLAMA_CPP names."""

import json
import os
import subprocess
import sys
from pathlib import Path

from sentencepiece import sentencepiece_model_pb2

from benchmarks.checkpoints import new_folder
from benchmarks.contestants.server import HOST, MODEL_NAME, Server, last_line
from benchmarks.machine import usable_cores
from benchmarks.models import RANDOM_MODELS, SPECIAL_TOKENS
from benchmarks.workloads import ModelFiles, Workload, adapter_names
from lorikeet.commands.bench.completions import Target
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.exchange import Address

VARIABLE = "BENCH_LLAMA_CPP"
FOUR_BITS = "Q4_0"  # groups of 32 weights, which it repacks for the processor
CONTEXT = 256  # tokens for each stream

# Runs a script once for each list of arguments, so that torch is imported once.
_REPEAT = """
import json, os, runpy, sys
script, calls = sys.argv[1], json.loads(sys.argv[2])
sys.path.insert(0, os.path.dirname(script))
for arguments in calls:
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


class Llama(Server):
    def __init__(self, files: ModelFiles, workload: Workload, *, four_bits: bool = False) -> None:
        super().__init__("llama-4bit" if four_bits else "llama", files, workload)
        self.details = f"{FOUR_BITS if four_bits else 'bf16'} weights, bf16 adapters"
        self._four_bits = four_bits
        self._home = Path(os.environ.get(VARIABLE, "")).absolute()
        self._programs = self._home / "build" / "bin"
        self._converted = files.adapter_root.parent / "gguf"
        self._adapters = adapter_names(workload.adapters)

    def lack(self) -> str | None:
        needed = ["llama-server", *["llama-quantize"] * self._four_bits]
        if os.environ.get(VARIABLE) and all((self._programs / name).exists() for name in needed):
            return None
        return f"set {VARIABLE} to a llama.cpp folder that has {' and '.join(needed)} in build/bin"

    def command(self, port: int) -> list[str]:
        streams = self.workload.concurrency
        command = [str(self._programs / "llama-server"), "--model", str(self._model_file())]
        command += ["--host", HOST, "--port", str(port), "--threads", str(len(usable_cores())), "--offline"]
        command += ["--parallel", str(streams), "--ctx-size", str(CONTEXT * streams), "--cache-ram", "0"]
        adapters = ",".join(map(str, self._adapter_files()))
        return [*command, "--flash-attn", "on", "--lora", adapters, "--lora-init-without-apply"]

    def make_target(self, address: Address) -> Target:
        return Target(address, MODEL_NAME, {name: number for number, name in enumerate(self._adapters)})

    def _model_file(self) -> Path:
        whole, quantized = (self._converted / kind / "model.gguf" for kind in ("bf16", FOUR_BITS))
        if not whole.exists():
            with new_folder(whole.parent) as folder:
                source = (
                    self._with_sentencepiece() if self.workload.model in RANDOM_MODELS else self.files.model
                )
                self._convert("convert_hf_to_gguf.py", [[source, "--outfile", folder / whole.name]])
        if self._four_bits and not quantized.exists():
            with new_folder(quantized.parent) as folder:
                _run(
                    "llama-quantize",
                    [self._programs / "llama-quantize", whole, folder / whole.name, FOUR_BITS],
                )
        return quantized if self._four_bits else whole

    def _adapter_files(self) -> list[Path]:
        root = self.files.adapter_root
        folder = self._converted / f"{root.name}-x{len(self._adapters)}"
        if not folder.exists():
            with new_folder(folder) as partial:
                calls: list[list[str | Path]] = [
                    [root / name, "--base", self.files.model, "--outfile", partial / f"{name}.gguf"]
                    for name in self._adapters
                ]
                self._convert("convert_lora_to_gguf.py", calls)
        return [folder / f"{name}.gguf" for name in self._adapters]

    def _convert(self, script: str, calls: list[list[str | Path]]) -> None:
        arguments = json.dumps([[*map(str, call), "--outtype", "bf16"] for call in calls])
        _run(script, [sys.executable, "-c", _REPEAT, self._home / script, arguments])

    def _with_sentencepiece(self) -> Path:
        """The converter takes a Phi-3 only with such a tokenizer. Prompts are ids, so any words will do."""
        path = self._converted / "source"
        if not path.exists():
            tokenizer = sentencepiece_model_pb2.ModelProto()
            tokenizer.trainer_spec.byte_fallback = True
            kinds = dict.fromkeys(SPECIAL_TOKENS, "CONTROL") | {"<unk>": "UNKNOWN"}
            kinds |= {f"<0x{byte:02X}>": "BYTE" for byte in range(256)}
            kinds |= {f"w{number}": "NORMAL" for number in range(len(kinds), self.files.vocab_size)}
            for piece, kind in kinds.items():
                tokenizer.pieces.add(piece=piece, type=kind)
            with new_folder(path) as folder:
                (folder / "tokenizer.model").write_bytes(tokenizer.SerializeToString())
                for file in (self.files.model / "config.json", *self.files.model.glob("model*")):
                    (folder / file.name).symlink_to(file)
        return path


def _run(name: str, command: list[str | Path]) -> None:
    print(f"Running {name}, once", file=sys.stderr)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BenchmarkError(f"{name} failed: {last_line(done.stderr)}")
