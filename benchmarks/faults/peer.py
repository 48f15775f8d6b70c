"""Has Optimum export and validate, in one process of its own environment for each."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .models import MODELS
from .subjects import Export, Fault, Subject
from .workspace import Workspace

# For each seed, the name of the error that the validation raised. None in place of the list: it cannot take the files.
PeerErrors = list[str | None] | None

_ABOUT_RESULTS = {None, "AtolError", "ShapeError"}


@dataclass(frozen=True)
class Optimum:
    python: Path
    workspace: Workspace

    def export(self, exports: Sequence[Export]) -> None:
        self._run("export", [self._job(export) for export in exports if not self.workspace.folder(export).exists()])

    def publish(self, checkpoint: str, task: str, library: str, folder: Path) -> None:
        self._run("publish", [{"checkpoint": checkpoint, "task": task, "library": library, "folder": str(folder)}])

    def validate(self, subjects: Sequence[Subject], seeds: Sequence[int]) -> dict[str, PeerErrors]:
        """Files count only if their correct form gets as far as a comparison of results."""
        subjects = [subject for subject in subjects if MODELS[subject.model].optimum_task]
        needed = {each.name: each for subject in subjects for each in (subject, _correct_form(subject))}
        jobs = [self._job(subject) | {"seed": seed} for subject in needed.values() for seed in seeds]
        raised = (result and result["error"] for result in self._run("validate", jobs))
        errors = {name: [next(raised) for _ in seeds] for name in needed}
        return {
            subject.name: errors[subject.name] if set(errors[_correct_form(subject).name]) <= _ABOUT_RESULTS else None
            for subject in subjects
        }

    def _job(self, subject: Subject) -> dict[str, Any]:
        return {
            "checkpoint": self.workspace.checkpoint(subject.model),
            "architecture": MODELS[subject.model].architecture,
            "task": MODELS[subject.model].optimum_task,
            "folder": str(self.workspace.folder(subject)),
        }

    def _run(self, action: str, jobs: list[dict[str, Any]]) -> list[Any]:
        if not jobs:
            return []
        stem = self.workspace.root / f"optimum-{action}"
        asked, answered, log = (stem.with_suffix(suffix) for suffix in (".jobs.json", ".results.json", ".log"))
        asked.write_text(json.dumps(jobs, indent=1))
        # -P keeps this package's module names from shadowing that environment's.
        command = [self.python, "-P", Path(__file__).with_name("in_optimum.py"), action, asked, answered]
        with log.open("w") as output:
            if subprocess.run(command, stdout=output, stderr=output, check=False).returncode:
                raise RuntimeError(f"Optimum could not {action}; see {log}.")
        return json.loads(answered.read_text())


def _correct_form(subject: Subject) -> Export:
    return subject.clean if isinstance(subject, Fault) else subject
