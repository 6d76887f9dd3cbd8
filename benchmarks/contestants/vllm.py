"""vLLM's CPU build, from the virtual environment that BENCH_VLLM names."""

import math
import os
from pathlib import Path

from benchmarks.checkpoints import LORA_RANK
from benchmarks.contestants.server import HOST, MODEL_NAME, Server
from benchmarks.machine import GIB, has_bf16, usable_cores
from benchmarks.workloads import ModelFiles, Workload, adapter_names

VARIABLE = "BENCH_VLLM"
CONTEXT = 2048
# The allocator and the OpenMP that its manual asks for, where the environment has them.
PRELOADED = ("libtcmalloc_minimal.so.4", "libiomp5.so")


class Vllm(Server):
    def __init__(self, files: ModelFiles, workload: Workload, *, lora: bool, float32: bool = True) -> None:
        """Without bfloat16 instructions it is several times faster in `float32`, if that is allowed."""
        super().__init__("vllm" if lora else "vllm-no-lora", files, workload)
        self.only_point = None if lora else "0"
        self._lora = lora
        self._home = Path(os.environ.get(VARIABLE, "")).absolute()
        self._dtype = "float32" if float32 and not has_bf16() else "bfloat16"
        self._builds = [path.stem for path in self._home.glob("lib/*/site-packages/vllm*.dist-info")]
        self.details = " ".join([*self._builds, self._dtype])

    def lack(self) -> str | None:
        if os.environ.get(VARIABLE) and self._builds:
            return None
        return f"set {VARIABLE} to a virtual environment that has vLLM's CPU build"

    def command(self, port: int) -> list[str]:
        command = [str(self._home / "bin" / "python"), "-m", "vllm.entrypoints.openai.api_server"]
        command += ["--model", str(self.files.model), "--served-model-name", MODEL_NAME]
        command += [
            "--host",
            HOST,
            "--port",
            str(port),
            "--dtype",
            self._dtype,
            "--max-model-len",
            str(CONTEXT),
        ]
        command += ["--max-num-seqs", str(self.workload.concurrency), "--max-num-batched-tokens", "512"]
        if self._lora:
            names = adapter_names(self.workload.adapters)
            command += ["--enable-lora", "--max-loras", str(len(names)), "--max-lora-rank", str(LORA_RANK)]
            command += ["--lora-modules", *(f"{name}={self.files.adapter_root / name}" for name in names)]
        return command

    def environment(self) -> dict[str, str]:
        libraries = [self._home / "lib" / name for name in PRELOADED]
        return {
            "PATH": f"{self._home / 'bin'}{os.pathsep}{os.environ['PATH']}",  # for its compiler's tools
            "LD_PRELOAD": ":".join(str(path) for path in libraries if path.exists()),
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": HOST,
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_KVCACHE_SPACE": str(self._cache_gib()),
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, usable_cores())),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        }

    def _cache_gib(self) -> int:
        """For all streams or one whole context, with a quarter to spare for the rounding to its blocks."""
        config, work = self.files.config, self.workload
        tokens = max(CONTEXT, work.concurrency * (work.prompt_tokens + work.new_tokens))
        width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
        values = 2 * config["num_hidden_layers"] * width * tokens
        return math.ceil(float(1.25 * values * (4 if self._dtype == "float32" else 2) / GIB))
