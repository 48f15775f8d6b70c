"""The check of the files beside a network's graphs. It is made once, and joins the check of the graphs last.

So remedies, diagnosis and saved cases, which are about graphs, never see its findings.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Obstacle
from onnxproof.detection.files import side_file_paths
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitReachedError, reported_as
from onnxproof.side_files.comparison import Comparison, Outcome
from onnxproof.side_files.folder import SideFolder
from onnxproof.side_files.media import PROCESSOR_FILES
from onnxproof.side_files.table import compare_folder, compare_pipeline_part
from onnxproof.side_files.tokenizer import TOKENIZER_FILES
from onnxproof.sources.network import Source
from onnxproof.sources.opening import OpenNetwork
from onnxproof.sources.original import Original
from onnxproof.targets.side_files import client_files
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.settings import CheckOptions

_EFFORT = Effort(flops=1e11)  # some minutes: enough for any vocabulary, and the end of a template that never returns


def start_side_check(
    source: Source, network: OpenNetwork, places: Sequence[Path], options: CheckOptions, *, meanwhile: bool = False
) -> Callable[[Checked], Checked]:
    """Compare the side files in `places`. The result waits for that, and adds it to a check.

    It is done by the reference, or `meanwhile` by a process of its own.
    """
    trusted = network.network.options.hub.trust_remote_code
    original = SideFolder(_files_of_original(source, network), network.scratch, trusted)
    if not original.paths:
        return lambda checked: checked
    held = {place: client_files(place, with_code=trusted) for place in places}
    whole = Comparison(original, original, network.description.signature, options.given.read().samples)
    comparisons = [
        replace(whole, copy=replace(original, paths=held[place]), place=_prefix(place, places[0]))
        for place in [place for place in places if held[place]] or places[:1]
    ]
    host = network.new_host() if meanwhile else network.reference
    started = host.submit(_compare, comparisons, network.network.name, network.network.component, effort=_EFFORT)

    def added_to(checked: Checked) -> Checked:
        try:
            with reported_as("Comparing the side files"):
                outcome = started.result()
        except OnnxproofError as error:
            cause: Obstacle = error.resource if isinstance(error, LimitReachedError) else "evidence"
            return checked.amended(obstacles=[(cause, str(error))])
        checked = checked.updated(
            notes=(*_summary(outcome), *outcome.notes, *checked.check.notes),
            untested=(*checked.check.untested, *outcome.untested),
        )
        return checked.amended(outcome.findings)

    return added_to


def _prefix(place: Path, top: Path) -> str:
    return "" if place == top else f"{Path(os.path.relpath(place, top)).as_posix()}/"


def _files_of_original(source: Source, network: OpenNetwork) -> dict[str, Path]:
    """A checkpoint's own files. A model object has those that its library saves, and an adapter changes its base's."""
    checkpoint = source.checkpoint
    if checkpoint.folder and not checkpoint.base:
        own = side_file_paths(checkpoint)
        return own and client_files(checkpoint.folder) | own
    saved = Path(tempfile.mkdtemp(dir=network.scratch))
    source.write_side_files(saved)
    with reported_as("Writing the side files"):
        network.reference.call(methodcaller("complete_side_files", saved))
    files = client_files(saved, with_code=True)
    if (origin := network.network.loaded_from) is None:
        return files
    # Where the processors were loaded from files, those are the reference, and not what saving makes of them.
    loaded = client_files(origin, with_code=True)
    kept = {name: path for name, path in files.items() if not _is_of_a_processor(name)}
    return kept | {name: path for name, path in loaded.items() if _is_of_a_processor(name) or name.endswith(".py")}


def _is_of_a_processor(name: str) -> bool:
    return bool(TOKENIZER_FILES.fullmatch(name) or PROCESSOR_FILES.fullmatch(name) or "chat_template" in name)


def _compare(_: Original, comparisons: Sequence[Comparison], network: str, component: str) -> Outcome:
    """The comparisons share one outcome."""
    for comparison in comparisons:
        if network:
            compare_pipeline_part(comparison, network, component)
        else:
            compare_folder(comparison)
    return comparisons[0].outcome


def _summary(outcome: Outcome) -> list[str]:
    kinds = {
        "Side files that are the original's own": outcome.same,
        "Side files that behave as the original's": outcome.alike,
    }
    return [f"{title}: {', '.join(subjects)}." for title, subjects in kinds.items() if subjects]
