"""Runs the cases, the sampler, the collectives and the CUDA graphs, and judges their errors."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lorikeet_kernels.interface import Backend, SamplingMetadata
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.distributed.tp_group import TpGroup
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.weights import Weights
from lorikeet_server.runner.compiled_model import CompiledModel
from lorikeet_server.runner.self_test.case import Case
from lorikeet_server.runner.self_test.mixer_cases import mixer_cases
from lorikeet_server.runner.self_test.projection_cases import projection_cases
from lorikeet_server.runner.self_test.row_cases import row_cases
from lorikeet_server.runner.self_test.sides import BLOCKS, Side, make_sides, noise
from lorikeet_server.runner.self_test.steps import graph_steps
from lorikeet_server.runner.self_test.weight_sample import WeightSample, sampled_rows

# An error is a row's largest difference over its largest value. Rounding to 16 bits or to int8 gives up to
# about 0.02, and a wrong kernel about 1. A whole pass adds up the rounding of all layers.
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE, _WHOLE_PASS_FACTOR = 2e-3, 0.06, 3
_NARROW = 8  # a row of fewer values may be near 0 by chance, so a step's rows are then judged as one
_SAMPLERS = (
    SamplingMetadata(top_n=3),
    SamplingMetadata(temperature=0.8, top_k=20, draw=0.6),
    SamplingMetadata(temperature=1.2, top_p=0.7, draw=0.3, repetition_penalty=1.3, history=(0, 2, 2)),
)


class SelfTest:
    """Each method raises RefusalError at the first error that is too large."""

    def __init__(
        self, partition: Partition, backend: Backend[Any, Any], dtype: torch.dtype, model: CompiledModel
    ) -> None:
        self._partition, self._backend, self._dtype, self._model = partition, backend, dtype, model
        self.errors: list[float] = []  # of each check so far

    def check_model(
        self, weights: Weights, sample: WeightSample, group: TpGroup | None, largest_graph: int
    ) -> None:
        """`largest_graph` is the most sequences that a CUDA graph holds, or 0 if there are no graphs."""
        partition, tolerance = self._partition, self._tolerance(sample)
        fast, reference = make_sides(self._backend, self._dtype, weights, sample, self._model)
        cases = row_cases(partition.spec, weights), projection_cases(sample), mixer_cases(partition, weights)
        self._check_cases(chain(*cases), fast, reference, tolerance)
        self._check_sampler(reference.backend)
        if group is not None:
            self._check_collectives(group, tolerance)
        if largest_graph and self._model.window_block_count >= BLOCKS:
            self._check_graphs(fast, largest_graph, _WHOLE_PASS_FACTOR * tolerance)

    def check_draft_copy(self, weights: Weights, sample: WeightSample) -> None:
        """The 4-bit copy shares all other ops with the model."""
        cases = (each._replace(name=f"the 4-bit copy's {each.name}") for each in projection_cases(sample))
        fast, reference = make_sides(self._backend, self._dtype, weights, sample, self._model)
        self._check_cases(cases, fast, reference, self._tolerance(sample))

    def _tolerance(self, sample: WeightSample) -> float:
        has_integers = sample.is_quantized or self._partition.int8_cache or self._backend.int8_adapters
        return _FLOAT32_TOLERANCE if self._dtype == torch.float32 and not has_integers else _ROUNDED_TOLERANCE

    def _check_cases(self, cases: Iterable[Case], fast: Side, reference: Side, tolerance: float) -> None:
        for case in cases:
            found, expected = (case.results(side, self._dtype) for side in (fast, reference))
            for step, rows in found.items():
                compared = rows[:, sampled_rows(rows.shape[1])] if case.is_sampled else rows
                self._compare(f"{case.name} in a {step} step", compared, expected[step], tolerance)

    def _check_sampler(self, reference: Backend[Any, Any]) -> None:
        # A few tokens have all the probability, so that rounding can't move a draw to its neighbour.
        logits = noise("logits", len(_SAMPLERS), self._partition.max_vocab_size) / 2
        logits[:, :: max(1, logits.shape[1] // 32)] += 24
        found = self._backend.sample(self._backend.pack_vector(logits.clone()), _SAMPLERS)
        for ours, expected in zip(found, reference.sample(logits, _SAMPLERS), strict=True):
            is_same = ours.token == expected.token and list(ours.top_ids) == list(expected.top_ids)
            self._judge(
                "the sampler", abs(ours.logprob - expected.logprob) if is_same else 1.0, _FLOAT32_TOLERANCE
            )

    def _check_collectives(self, group: TpGroup, tolerance: float) -> None:
        rank, ranks = self._partition.rank, self._partition.world_size
        every = torch.arange(ranks * 4 * self._partition.spec.hidden_size).cos().view(ranks, 4, -1)
        mine = self._backend.pack_vector(every[rank].clone()).to(self._dtype)
        self._compare("all-gather", group.all_gather(mine).flatten(1), every.flatten(1), tolerance)
        group.all_reduce(mine)
        self._compare("all-reduce", mine, every.sum(0), tolerance)

    def _check_graphs(self, fast: Side, largest: int, tolerance: float) -> None:
        """Replay the serving graphs, with adapters that were loaded after their capture, and with none."""
        slots = self._model.state_slots if self._partition.state_shapes() else largest
        for step, chunks in graph_steps(fast, self._partition.spec.vocab_size, min(largest, slots)).items():
            replayed = self._model.forward(chunks).to("cpu", copy=True)
            rows = torch.split(self._model.body(chunks), 1)
            eager = self._model.logits(
                [(row, chunk.adapter) for row, chunk in zip(rows, chunks, strict=True)]
            ).cpu()
            # A random adapter can make a sound model overflow in float16.
            if (finite := eager.isfinite().all(1)).any():
                self._compare(f"the CUDA graph of a {step} step", replayed[finite], eager[finite], tolerance)

    def _compare(self, name: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
        found, expected = found.cpu().float(), expected.cpu().float()
        if expected.shape[1] < _NARROW:
            found, expected = found.reshape(1, -1), expected.reshape(1, -1)
        errors = (found - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-12)
        self._judge(name, float(errors.max()), tolerance)

    def _judge(self, name: str, error: float, tolerance: float) -> None:
        if not error <= tolerance:  # NaN fails too
            raise RefusalError(
                f"the self-test failed: {name} is off by {error:.2g} on {self._backend.description}, where "
                f"rounding explains {tolerance:g}; serve with --kernels reference, and report this line"
            )
        self.errors.append(error)
