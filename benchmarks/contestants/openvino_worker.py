"""Runs in OpenVINO's environment, and answers each line of requests with the seconds that they took."""

import json
import sys
import time
from collections import deque
from importlib import import_module
from typing import Any

import numpy as np


def main(folder: str, streams: int, cache_gib: int) -> None:
    openvino, genai = import_module("openvino"), import_module("openvino_genai")
    settings = genai.SchedulerConfig()
    settings.cache_size = cache_gib
    settings.max_num_batched_tokens = 512
    settings.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(folder, settings, "CPU")
    for line in sys.stdin:
        queue, handles, began = deque(json.loads(line)), dict[int, Any](), time.perf_counter()
        while queue or handles:
            while queue and len(handles) < streams:
                prompt, new_tokens = queue.popleft()
                sampling = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
                ids = openvino.Tensor(np.array([prompt]))
                handles[len(queue)] = pipeline.add_request(len(queue), ids, sampling), new_tokens
            pipeline.step()
            for number, (handle, new_tokens) in list(handles.items()):
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    if len(handle.read_all()[0].generated_ids) != new_tokens:
                        sys.exit("An answer has the wrong length.")
                    del handles[number]
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
