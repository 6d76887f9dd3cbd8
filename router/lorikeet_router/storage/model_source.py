"""Finds the base model's folder, and has it downloaded if need be."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorikeet_router.errors import LaunchError
from lorikeet_router.storage import checkpoints
from lorikeet_router.storage.files import is_complete, is_truncated
from lorikeet_router.storage.model_files import is_adapter, reject_training_run, weight_files
from lorikeet_router.storage.model_name import HubModel
from lorikeet_router.storage.s3_address import S3Address

# Checks a model's config and tokenizer before its weights are downloaded, and raises to stop the download.
Approval = Callable[[Path], None]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    commit: str | None  # in S3, the files' version; None for a folder of the operator's own


def find_model(model: Path | HubModel | S3Address, approve: Approval | None) -> ModelSource:
    """Return the model's folder. Without `approve` it may lack weights. For an adapter it has the config."""
    if isinstance(model, Path):
        return ModelSource(_local(model), None)
    from lorikeet_router.storage.model_download import download_model  # the hub's client is slow to import

    return download_model(model, approve)


def _local(folder: Path) -> Path:
    """Return the folder, or the highest complete checkpoint if it is a run's `latest`."""
    if not checkpoints.means_latest(folder):
        with suppress(OSError):  # whoever reads its files explains that
            reject_training_run(str(folder), {path.name for path in folder.iterdir()})
        return folder
    for checkpoint in (folder.parent / name for name in checkpoints.in_folder(folder.parent)):
        names = {path.name for path in checkpoint.glob("*") if not is_truncated(path)}
        if is_complete(names) and (is_adapter(names) or names.issuperset(weight_files(names, checkpoint))):
            return checkpoint
    raise LaunchError(f"{folder.parent} has no checkpoint with a config and whole weights; wait for one")
