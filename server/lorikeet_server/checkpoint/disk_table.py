"""Reads the rows of a large table from a checkpoint while the model runs.

The file is read and not mapped, since overwriting a mapped file kills the process.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from lorikeet_kernels.interface import DiskTable
from lorikeet_server.checkpoint.weight_files import SafetensorsFile, WeightsFile
from lorikeet_server.errors import RefusalError


def open_disk_table(file: WeightsFile, name: str, own: range, rows: int) -> DiskTable:
    """The rows `own` of a tensor, and then rows of zeros up to `rows`."""
    width = file.describe(name).shape[1]
    if not isinstance(file, SafetensorsFile):  # a pickle can't be read in parts
        whole = file.read(name, slice(own.start, own.stop))
        whole = torch.cat([whole, whole.new_zeros(rows - len(own), width)])
        return DiskTable(rows, width, lambda tokens: whole[list(tokens)])

    # An open file keeps its content when a trainer deletes it or renames another over it.
    kept = SafetensorsFile(file.path)

    def read(tokens: Sequence[int]) -> Tensor:
        try:
            return kept.read_rows(name, [own[token] if token < len(own) else None for token in tokens])
        finally:
            if kept.was_rewritten():
                raise RefusalError(
                    f"{kept.path} was overwritten, and each step reads from it; start the server again"
                )

    weakref.finalize(read, kept.close)
    return DiskTable(rows, width, read)
