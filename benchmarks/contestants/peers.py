"""Every peer that serves adapters on unquantised weights, installed or not."""

from benchmarks.contestants.contestant import Contestant
from benchmarks.contestants.llama import Llama
from benchmarks.contestants.peft import Peft
from benchmarks.contestants.vllm import Vllm
from benchmarks.workloads import ModelFiles, Workload


def peers(files: ModelFiles, workload: Workload, *, float32: bool = True) -> list[Contestant]:
    """Without bfloat16 instructions vLLM and PEFT are faster in float32, if that fits in memory."""
    dtypes = ["bfloat16", "float32"] if float32 else ["bfloat16"]
    servers = [Llama(files, workload), Vllm(files, workload, lora=True, float32=float32)]
    return [*servers, *(Peft(files, workload, dtype) for dtype in dtypes)]
