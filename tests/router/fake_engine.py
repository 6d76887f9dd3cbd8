"""A TokenEngine that plays a script, and remembers what it was asked."""

import asyncio
import json

from lorikeet_router.jobs import AdapterTraits, ModelInfo, Placement, Sampled

STALL = object()  # in a script: no further token ever comes
VOCAB_SIZE = 1000


class FakeEngine:
    def __init__(self):
        self.info = ModelInfo(
            model_type="llama",
            dtype="float32",
            device="cpu",
            kernels="reference",
            vocab_size=VOCAB_SIZE,
            end_ids=frozenset({999}),
            context_length=4096,
            block_size=16,
            block_count=512,
            adapter_memory=1 << 20,
        )
        self.healthy = True
        self.outgrown_steps = 0
        self.script = [70]  # ids, exceptions to raise, or STALL; it repeats
        self.logprob = -0.5
        self.streams = []
        self.checked = []
        self.unloaded = []
        self.adapter_vocab_size = VOCAB_SIZE
        self.checks_stall = False
        self.refusal = None  # given a folder, returns the error for `check_adapter` to raise

    @property
    def jobs(self):
        return [stream.job for stream in self.streams]

    async def check_adapter(self, folder, blend=None):
        self.checked.append(folder)
        while self.checks_stall:
            await asyncio.sleep(0.005)
        if self.refusal is not None:
            raise self.refusal(folder)
        return AdapterTraits(1234, 8, self.adapter_vocab_size)

    async def locate_adapters(self, refs):
        return [Placement("device", 0) for _ in refs]

    def unload_adapter(self, ref):
        self.unloaded.append(ref)

    def submit(self, job):
        self.streams.append(FakeStream(job, self.script, self.logprob))
        return self.streams[-1]


class FakeStream:
    cached_tokens = 1
    queue_seconds = 0.0

    def __init__(self, job, script, logprob):
        self.job = job
        self.closed = False
        self.sent = 0
        self._script = script
        self._logprob = logprob
        self._finished = False

    @property
    def has_more(self):
        return self.sent % 3 and self._script[self.sent % len(self._script)] is not STALL

    def __aiter__(self):
        return self

    async def __anext__(self):
        await asyncio.sleep(0)
        if self._finished or self.closed:
            raise StopAsyncIteration
        step = self._script[self.sent % len(self._script)]
        if step is STALL:
            await asyncio.Event().wait()
        if isinstance(step, Exception):
            raise step
        self.sent += 1
        finish = None
        if step in self.job.end_ids:
            finish = "eos_token"
        elif self.sent == self.job.max_new_tokens:
            finish = "length"
        self._finished = finish is not None
        top = tuple((step + rank, self._logprob - rank) for rank in range(self.job.sampling.top_n))
        return Sampled(step, self._logprob, top, finish)

    def close(self):
        self.closed = True


def write_adapter(folder, weights=b"weights"):
    """Only the shard reads these files, so any content will do."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder
