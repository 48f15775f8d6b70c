"""What detection found out about a model, and where to look for it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Framework = Literal["pt", "tf", "onnx"]
Library = Literal["transformers", "sentence_transformers", "timm", "diffusers", "keras", "tensorflow", "torch", "onnx"]


@dataclass(frozen=True)
class HubOptions:
    """Where in a repository or folder the model is, and how the Hub is reached."""

    revision: str | None = None
    subfolder: str = ""
    cache_dir: str | Path | None = None
    token: str | bool | None = field(default=None, repr=False)
    trust_remote_code: bool = False


@dataclass(frozen=True)
class HubLocation:
    """Where on the Hub a model is, whether a URL or the options said so."""

    repo: str
    revision: str = "main"
    subfolder: str = ""
    offline: bool = False  # the Hub did not answer, so only cached files are known


@dataclass(frozen=True)
class Evidence:
    """Why one fact about a checkpoint is believed."""

    about: str
    reason: str


@dataclass(frozen=True)
class Checkpoint:
    """A model's framework, library and task, with the evidence for each.

    `weights` and `files` are relative to the model's own folder. `folder` is that folder on this machine: None for a
    Hub model whose files have not been fetched, and for a model that is already loaded.
    """

    source: str
    framework: Framework
    library: Library
    task: str | None
    weights: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    files: tuple[str, ...] = field(default=(), repr=False)
    folder: Path | None = None
    variant: str | None = None
    commit: str | None = None
    location: HubLocation | None = field(default=None, repr=False)
    base: "Checkpoint | None" = field(default=None, repr=False)  # of a PEFT adapter, once that is fetched
    has_given_task: bool = field(default=False, repr=False, compare=False)

    @property
    def is_from_cache(self) -> bool:
        """Whether the Hub was not reached, so that the model may be an old one."""
        return self.location is not None and self.location.offline

    @property
    def is_adapter(self) -> bool:
        return bool(self.weights) and self.weights[0].startswith("adapter_model")
