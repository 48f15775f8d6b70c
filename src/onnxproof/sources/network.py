"""A model as the workflows see it: a source of networks, each of which declares how it is exported and inspected."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onnxproof.core.case import Sample
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.options import LoadOptions
from onnxproof.core.report import Untested
from onnxproof.detection.files import copy_side_files
from onnxproof.sources.readable_folder import size_in_float32


@dataclass(frozen=True)
class Backend:
    """The framework that runs an original. `exporter` and `inspector` are rows of those two tables.

    With `forks`, one process loads the original and is forked for each job. Otherwise the jobs take turns in it.
    With `has_tracers`, the exporter runs the model's code, and can do so in several ways.
    """

    exporter: str | None
    inspector: Literal["modules", "nodes", "none"]
    forks: bool
    has_tracers: bool = False


PYTORCH = Backend("torch", "modules", forks=True, has_tracers=True)
TENSORFLOW = Backend("tensorflow", "none", forks=False)  # its threads do not survive a fork
ONNX = Backend(None, "nodes", forks=True)


@dataclass(frozen=True)
class Network:
    """One original that is exported and checked by itself: a BERT, or the UNet of a pipeline.

    `name` is its folder in the export, and empty for a model's only network. `model` is as the user gave it.
    The graph of `users_code` depends on constants and code that no fingerprint sees, and its faults are theirs to fix.
    """

    model: object
    checkpoint: Checkpoint
    options: LoadOptions
    backend: Backend
    name: str = ""
    users_code: bool = False
    layers_may_repeat: bool = True
    component: str = ""  # its folder in a pipeline's checkpoint

    def takes(self, sample: Sample) -> bool:
        """Whether one of the user's samples is meant for this network."""
        return True

    @property
    def loaded_from(self) -> Path | None:
        """The folder that a transformers model object came from, if that is on this machine."""
        name = getattr(self.model, "name_or_path", "") if self.checkpoint.library == "transformers" else ""
        return folder_of_origin(name, self.options)

    @property
    def weight_bytes(self) -> int:
        """The size of its weights in float32, as far as files tell it."""
        checkpoint = self.checkpoint.base or self.checkpoint
        if checkpoint.folder is None:
            return 0
        return sum(size_in_float32(checkpoint.folder / name) for name in checkpoint.weights)


class Source:
    """A model of one network. A library whose models have several derives its own source from this."""

    has_several_networks = False

    def __init__(self, whole: Network) -> None:
        self.checkpoint = whole.checkpoint
        self.networks: Sequence[Network] = (whole,)
        self.untested: Sequence[Untested] = ()

    def write_side_files(self, folder: Path) -> None:
        """Write the configs, tokenizers and processors that go beside the graphs."""
        copy_side_files(self.checkpoint, folder)

    def remarks_on(self, folder: Path) -> list[str]:
        """Notes on the side files of an export that is being verified."""
        return []


def folder_of_origin(name_or_path: str, options: LoadOptions) -> Path | None:
    """Where a loaded model came from, if that is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if not name_or_path:
        return None
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    try:
        config = try_to_load_from_cache(name_or_path, "config.json", options.hub.cache_dir, options.hub.revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None
