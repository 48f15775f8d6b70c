"""Builds each subject's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import models
from .exporters import EXPORTERS, REWRITERS
from .subjects import Export, Fault, Subject


def not_copied(folder: str, files: list[str]) -> list[str]:
    """Beside split decoders, a merged one would be a healthy copy of a damaged one. The report's hashes go stale."""
    return [
        name for name in files if name == "onnxproof.json" or ("_merged." in name and "decoder_model.onnx" in files)
    ]


def exported_from(subject: Subject) -> Export:
    """The export that the subject is, or is an edited copy of."""
    if isinstance(subject, Fault) or subject.exporter in REWRITERS:
        return Export("onnxproof", subject.model)
    return subject


@dataclass(frozen=True)
class Workspace:
    root: Path

    def folder(self, subject: Subject) -> Path:
        return self.root / "subjects" / subject.name

    def checkpoint(self, model: str) -> str:
        """Where another environment finds the model."""
        if hub_id := models.MODELS[model].hub_id:
            return hub_id
        folder = self.root / "checkpoints" / model
        if not folder.exists():
            with completed(folder) as staging:
                models.load(model).save_pretrained(staging)
        return str(folder)

    def export(self, export: Export) -> None:
        if not self.folder(export).exists():
            with completed(self.folder(export)) as staging:
                EXPORTERS[export.exporter](export.model, staging)

    def build(self, subject: Subject) -> None:
        """Exports are kept. Edited copies are cheap, and are made again so that they follow their definitions."""
        source = exported_from(subject)
        self.export(source)
        if source is subject:
            return
        with completed(self.folder(subject)) as staging:
            shutil.copytree(self.folder(source), staging, ignore=not_copied)
            if isinstance(subject, Fault):
                subject.plant(staging / subject.file)
            else:
                REWRITERS[subject.exporter](staging / "model.onnx")


@contextmanager
def completed(folder: Path) -> Iterator[Path]:
    """So that an interrupted run leaves nothing that a later one would reuse."""
    staging = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(staging, ignore_errors=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    yield staging
    shutil.rmtree(folder, ignore_errors=True)
    staging.rename(folder)
