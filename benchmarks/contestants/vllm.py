"""vLLM's CPU build, from the virtual environment that BENCH_VLLM names."""

import json

from benchmarks.checkpoints import LORA_RANK
from benchmarks.contestants.environment import Environment
from benchmarks.contestants.server import HOST, MODEL_NAME, Server
from benchmarks.machine import has_bf16, usable_cores
from benchmarks.models import spec_of
from benchmarks.workloads import ModelFiles, Workload, adapter_names

CONTEXT = 2048
# The allocator and the OpenMP that its manual asks for, where the environment has them.
PRELOADED = ("libtcmalloc_minimal.so.4", "libiomp5.so")


class Vllm(Server):
    def __init__(self, files: ModelFiles, workload: Workload, *, lora: bool, float32: bool = True) -> None:
        """Without bfloat16 instructions it is several times faster in `float32`, if that is allowed."""
        super().__init__("vllm" if lora else "vllm-no-lora", files, workload)
        self.only_point = None if lora else "0"
        self._lora = lora
        self._environment = Environment("BENCH_VLLM", "vllm")
        self._dtype = "float32" if float32 and not has_bf16() else "bfloat16"
        self._context = max(CONTEXT, workload.prompt_tokens + workload.new_tokens)
        self.details = f"{self._environment.version} {self._dtype}"

    def lack(self) -> str | None:
        return self._environment.lack("vLLM's CPU build")

    def command(self, port: int) -> list[str]:
        command = [self._environment.program("python"), "-m", "vllm.entrypoints.openai.api_server"]
        command += ["--model", str(self.files.model), "--served-model-name", MODEL_NAME]
        command += [
            "--host",
            HOST,
            "--port",
            str(port),
            "--dtype",
            self._dtype,
            "--max-model-len",
            str(self._context),
        ]
        command += ["--max-num-seqs", str(self.workload.concurrency), "--max-num-batched-tokens", "512"]
        if self._lora:
            names = adapter_names(self.workload.adapters)
            command += ["--enable-lora", "--max-loras", str(len(names)), "--max-lora-rank", str(LORA_RANK)]
            # It can't tell that PEFT has saved the experts' LoRA fused.
            fused = any(layer.experts for layer in spec_of(self.files.config).layers)
            command += ["--enable-mixed-moe-lora-format"] * fused + ["--lora-modules"]
            for name in names:
                module = {"name": name, "path": str(self.files.adapter_root / name)}
                command.append(json.dumps(module | ({"is_3d_lora_weight": True} if fused else {})))
        return command

    def environment(self) -> dict[str, str]:
        libraries = [self._environment.home / "lib" / name for name in PRELOADED]
        return {
            "PATH": self._environment.path,  # for its compiler's tools
            "LD_PRELOAD": ":".join(str(path) for path in libraries if path.exists()),
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": HOST,
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_KVCACHE_SPACE": str(
                self.files.cache_gib(self.workload, 4 if self._dtype == "float32" else 2, self._context)
            ),
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, usable_cores())),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        }
