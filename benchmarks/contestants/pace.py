"""AMD PACE's server, from the virtual environment that BENCH_PACE names. It has no LoRA."""

import shutil

from benchmarks.contestants.environment import Environment
from benchmarks.contestants.server import HOST, Server, free_port
from benchmarks.machine import has_bf16, usable_cores
from benchmarks.workloads import ModelFiles, Workload
from lorikeet.commands.bench.completions import Target
from lorikeet.commands.bench.exchange import Address


class Pace(Server):
    only_point = "0"
    health_path = "/v1/health"

    def __init__(self, files: ModelFiles, workload: Workload) -> None:
        super().__init__("pace", files, workload)
        self._environment = Environment("BENCH_PACE", "amd_pace")
        self.details = self._environment.version

    def lack(self) -> str | None:
        if not has_bf16():
            return "it needs a processor with AVX-512 and bfloat16"
        return self._environment.lack("amd-pace") or (None if shutil.which("numactl") else "install numactl")

    def command(self, port: int) -> list[str]:
        flags = {
            "router_host": HOST,
            "router_port": port,
            "server_host": HOST,
            "server_port": free_port(),
            "server_model": self.files.model,
            "serve_type": "continuous_batch",
            "kv_cache_type": "SLAB_POOL",
            "kv_cache_memory_gb": self.files.cache_gib(self.workload),
            "token_budget": 512,
            "numa_physcpubind": ",".join(map(str, usable_cores())),
        }
        return [
            self._environment.program("pace-server"),
            *(f"--{key}={value}" for key, value in flags.items()),
        ]

    def environment(self) -> dict[str, str]:
        return {"PATH": self._environment.path, "DO_NOT_TRACK": "1"}

    def make_target(self, address: Address) -> Target:
        return Target(address, str(self.files.model))
