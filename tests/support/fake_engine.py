"""A TokenEngine that plays a script, and remembers what it was asked."""

import asyncio
import json
import random

from lorikeet_router.engine.interface import (
    AdapterLocation,
    AdapterTraits,
    ModelInfo,
    Occupancy,
    SampledToken,
)

STALL = object()  # in a script: no further token ever comes
VOCAB_SIZE = 1000
HIDDEN_SIZE = 8


class FakeEngine:
    def __init__(self):
        self.info = ModelInfo(
            model_type="llama",
            dtype="float32",
            device="cpu",
            kernels="reference",
            vocab_size=VOCAB_SIZE,
            eos_token_ids=frozenset({999}),
            context_length=4096,
            block_size=16,
            block_count=512,
            adapter_memory=1 << 20,
        )
        self.healthy = self.progressing = True
        self.held = Occupancy(0, 0, 0, frozenset(), frozenset(), frozenset(), 0)
        self.eager_fallbacks = 0
        self.script = [70]  # ids, exceptions to raise, or STALL; it repeats
        self.logprob = -0.5
        self.streams = []
        self.checked = []
        self.unloaded = []
        self.pinned = []  # a ref for each pin
        self.pin_refusal = None  # the error for `pin_adapter` to raise
        self.adapter_vocab_size = VOCAB_SIZE
        self.labels = {}  # the `weights` given to `write_adapter` -> the labels of that adapter's head
        self.pooled = []  # (job, pooling)
        self.checks_stall = False
        self.is_paused = False
        self.controls = []  # the calls of `pause` and `reset_prefix_cache`
        self.refusal = None  # given a folder, returns the error for `check_adapter` to raise

    @property
    def jobs(self):
        return [stream.job for stream in self.streams]

    @property
    def has_generated(self):
        return any(stream.sent for stream in self.streams)

    @property
    def resident_adapters(self):
        return self.occupancy().resident_adapters

    def occupancy(self):
        return self.held

    async def check_adapter(self, folder, blend=None):
        self.checked.append(folder)
        while self.checks_stall:
            await asyncio.sleep(0.005)
        if self.refusal is not None:
            raise self.refusal(folder)
        return AdapterTraits(1234, 8, self.adapter_vocab_size, labels=self._labels_of(folder))

    async def locate_adapters(self, refs):
        return [AdapterLocation("device", 0, ref in self.pinned) for ref in refs]

    async def pin_adapter(self, ref, replaces=None):
        await asyncio.sleep(0)
        if self.pin_refusal is not None:
            raise self.pin_refusal
        self.pinned.append(ref)
        self.unpin_adapter(replaces)

    def unpin_adapter(self, ref):
        if ref in self.pinned:
            self.pinned.remove(ref)

    def unload_adapter(self, ref):
        self.unloaded.append(ref)

    async def pause(self, mode):
        self.is_paused = True
        self.controls.append(mode)

    def resume(self):
        self.is_paused = False

    def reset_prefix_cache(self, recompute_running=False):
        self.controls.append("reset running" if recompute_running else "reset")

    def submit(self, job):
        self.streams.append(FakeStream(job, self.script, self.logprob))
        return self.streams[-1]

    async def pool(self, job, pooling):
        """Stalls or fails if the script starts so."""
        self.pooled.append((job, pooling))
        await _play(self.script[0])
        size = len(self._labels_of(job.adapter.folder)) if pooling == "classify" else HIDDEN_SIZE
        rng = random.Random(repr((job.prompt, pooling, job.adapter and job.adapter.version)))
        return [rng.gauss(0, 2) for _ in range(size)]

    def _labels_of(self, folder):
        return (
            tuple(self.labels.get((folder / "adapter_model.safetensors").read_bytes(), ()))
            if self.labels
            else ()
        )


async def _play(step):
    await asyncio.sleep(0)
    if step is STALL:
        await asyncio.Event().wait()
    if isinstance(step, Exception):
        raise step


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
        self._last = []
        self._rng = random.Random(job.sampling.seed)
        scored = job.prompt[1:] if job.prompt_logprobs else ()
        self.prompt_logprobs = [
            self._sampled(token, -at / 4)._replace(rank=at) for at, token in enumerate(scored, start=1)
        ]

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
        if not isinstance(step, int):
            await _play(step)
        if self.job.constraint is not None:
            step = await self._allowed(step)
        self.sent += 1
        finish = None
        if step in self.job.stop_token_ids:
            finish = "eos_token"
        elif self.sent == self.job.max_new_tokens:
            finish = "length"
        self._finished = finish is not None
        return self._sampled(step, self._logprob, finish)

    def _sampled(self, token, logprob, finish=None):
        top = tuple((token + rank, logprob - rank) for rank in range(self.job.sampling.top_n))
        return SampledToken(token, logprob, top, finish)

    async def _allowed(self, wanted):
        """The script's token if the constraint allows it, or else an end token, or else one by the seed."""
        (mask,) = await self.job.constraint.masks(self._last)
        bits = int.from_bytes(mask, "little")
        preferred = [token for token in (wanted, *sorted(self.job.stop_token_ids)) if bits >> token & 1]
        self._last = preferred[:1] or [
            self._rng.choice([at for at in range(8 * len(mask)) if bits >> at & 1])
        ]
        return self._last[0]

    def close(self):
        self.closed = True


def write_adapter(folder, weights=b"weights"):
    """Only the shard reads these files, so any content will do."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8}))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder
