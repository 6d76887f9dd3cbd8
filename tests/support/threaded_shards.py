"""Shards in threads of one process, with a barrier in place of gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor

from lorikeet_server.distributed import tp_group
from lorikeet_server.startup import loading
from tests.support.shard_rig import Shard


class Exchange:
    """Only one thread computes at a time, since Triton's interpreter has global state."""

    def __init__(self, count, monkeypatch):
        self.count, self.collectives = count, 0
        self._mine, self._parts = threading.local(), {}
        self._barrier, self._turn = threading.Barrier(count, timeout=120), threading.Lock()
        monkeypatch.setattr(tp_group.distributed, "init_process_group", lambda *_, **__: None)
        monkeypatch.setattr(tp_group.distributed, "all_gather", self._all_gather)
        # Shards that start together would undo each other's patches of this in the wrong order.
        monkeypatch.setattr(loading, "warm_up", lambda *_: None)

    def each(self, work):
        def as_rank(rank):
            self._mine.rank = rank
            with self._turn:
                return work(rank)

        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(as_rank, range(self.count)))

    def _all_gather(self, outs, part):
        self.collectives += self._mine.rank == 0
        self._parts[self._mine.rank] = part
        self._turn.release()
        self._barrier.wait()
        for rank, out in enumerate(outs):
            out.copy_(self._parts[rank])
        self._barrier.wait()
        self._turn.acquire()


def start(folder, kernels, count, tmp_path):
    socket = str(tmp_path / "shard")
    return [
        Shard(folder, kernels, device="cpu", shards=count, rank=rank, socket_path=socket)
        for rank in range(count)
    ]
