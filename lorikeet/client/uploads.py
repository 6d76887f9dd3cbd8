"""Chooses the files of an adapter's folder that are uploaded, and counts their bytes as they are sent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from tqdm.auto import tqdm

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapters.safetensors")
# The files that the server keeps. A checkpoint's optimiser state is larger than all of them together.
FILES = (
    *(_CONFIG, *_WEIGHTS, "added_tokens.json", "additional_chat_templates/tool_use.jinja"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "config.json"),
    *("README.md", "tokenizer.model", "vocab.json", "merges.txt"),
)


@dataclass(frozen=True)
class Upload:
    folder: Path
    shows_progress: bool | None  # None: only on a terminal or in a notebook

    @contextmanager
    def parts(self) -> Iterator[list[tuple[str, tuple[str, FileIO]]]]:
        """Open the files, and yield them as httpx2 takes them. Raises ValueError if one is missing."""
        sizes = {name: (self.folder / name).stat().st_size for name in self._names()}
        hidden = None if self.shows_progress is None else not self.shows_progress
        with ExitStack() as stack:
            total = sum(sizes.values())
            bar = stack.enter_context(
                tqdm(total=total, desc="Uploading", unit="B", unit_scale=True, disable=hidden)
            )
            files = {
                name: stack.enter_context(_CountedFile(self.folder / name, bar.update)) for name in sizes
            }
            yield [("files", named) for named in files.items()]

    def _names(self) -> list[str]:
        if not self.folder.is_dir():
            raise ValueError(f"{self.folder} is not a folder; give the folder that the trainer saved")
        names = [name for name in FILES if (self.folder / name).is_file()]
        if _CONFIG not in names:
            # Sorting by length first puts checkpoint-1000 after checkpoint-999.
            inside = [str(path.parent) for path in self.folder.glob(f"*/{_CONFIG}")]
            example = max(inside, key=lambda path: (len(path), path), default="")
            advice = (
                f"an adapter's folder, such as {example}" if inside else "the folder that the trainer saved"
            )
            raise ValueError(f"{self.folder} has no {_CONFIG}; give {advice}")
        if set(names).isdisjoint(_WEIGHTS):
            raise ValueError(
                f"{self.folder} has no {_WEIGHTS[0]}; only safetensors weights are taken, so save the "
                "adapter with save_pretrained(safe_serialization=True)"
            )
        return names


class _CountedFile(FileIO):
    def __init__(self, path: Path, count: Callable[[int], object]) -> None:
        super().__init__(path)
        self._count = count

    def read(self, size: int | None = -1, /) -> bytes:
        self._count(len(chunk := super().read(size)))
        return chunk
