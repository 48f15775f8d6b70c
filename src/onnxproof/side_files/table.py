"""The subjects that a folder is compared on, and the comparison of a folder on all of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import as_plain_utf8, read_json_object
from onnxproof.detection.files import check_side_file
from onnxproof.detection.listing import subfolders
from onnxproof.side_files.chat import CHAT_TEMPLATE
from onnxproof.side_files.comparison import Comparison, NotComparableError, Subject, UnusableError
from onnxproof.side_files.diffusion import NETWORK_SETTINGS, PIPELINE_SETTINGS, SCHEDULER
from onnxproof.side_files.genai import GENAI
from onnxproof.side_files.generation import GENERATION
from onnxproof.side_files.labels import LABELS
from onnxproof.side_files.media import PROCESSOR, TIMM_PREPROCESSING
from onnxproof.side_files.placeholders import PLACEHOLDERS
from onnxproof.side_files.stages import STAGES
from onnxproof.side_files.tokenizer import TOKENIZER

SUBJECTS = (TOKENIZER, CHAT_TEMPLATE, PROCESSOR, PLACEHOLDERS, TIMM_PREPROCESSING, LABELS, GENERATION, GENAI, STAGES)


def compare_folder(comparison: Comparison, subjects: Sequence[Subject] = SUBJECTS) -> None:
    """Fills the comparison's outcome."""
    subjects = [each for each in subjects if each.matters(comparison.signature)]
    held = [each for each in subjects if (each.derives_from or each.is_held)(comparison.original)]
    damaged = set(_damaged_files(comparison, held))
    # The original's stand in for them, so that what else is wrong shows in the same run.
    mended = replace(comparison, copy=comparison.copy.with_files_of(comparison.original, *damaged))
    for subject in subjects:
        if subject not in held:
            if not comparison.differing(subject.files) or not _is_held_undamaged(comparison, subject):
                continue
            comparison.leave_out(subject.what, "the original has none")
        elif subject.is_held(mended.copy):
            _compare_subject(mended, subject)
        elif not (subject.derives_from or any(map(subject.files.fullmatch, damaged))):
            comparison.leave_out(subject.what, "the folder has none")


def compare_pipeline_part(comparison: Comparison, network: str, component: str) -> None:
    """The files that clients use with one network: a text encoder's tokenizer, and a denoiser's scheduler."""
    if component.startswith("text_encoder"):
        compare_folder(comparison.under(component.replace("text_encoder", "tokenizer")), [TOKENIZER])
        return
    # The files of a pipeline object are saved as an export has them, with a folder for each half of an autoencoder.
    folder = component if component in subfolders(comparison.original.paths) else network
    compare_folder(replace(comparison.under(network), original=comparison.original.under(folder)), [NETWORK_SETTINGS])
    if component in ("unet", "transformer"):
        compare_folder(comparison, [SCHEDULER, PIPELINE_SETTINGS])


def _is_held_undamaged(comparison: Comparison, subject: Subject) -> bool:
    try:
        return subject.is_held(comparison.copy)
    except OnnxproofError:
        return False


def _damaged_files(comparison: Comparison, subjects: Sequence[Subject]) -> Iterator[str]:
    names = dict.fromkeys(name for subject in subjects for name in comparison.differing(subject.files))
    for name in (name for name in names if name in comparison.copy):
        path = comparison.copy.paths[name]
        try:
            if path.exists() and not path.is_file():
                raise OnnxproofError(f"{path} is not a regular file. Copy it again.")
            (read_json_object if path.suffix == ".json" and name != "modules.json" else check_side_file)(path)
        except OnnxproofError as error:
            comparison.damage(name, str(error).replace(str(path), comparison.place + name))
            yield name
        else:
            if as_plain_utf8(path) is not None:
                comparison.remark(name, "is not plain UTF-8, so transformers cannot read it. Save it so, with no BOM")


def _compare_subject(comparison: Comparison, subject: Subject) -> None:
    outcome, what = comparison.outcome, comparison.located(subject.what)
    known, differing = len(outcome.findings), comparison.differing(subject.files)
    try:
        how = subject.compare(comparison) if differing else None
    except NotComparableError as error:
        comparison.leave_out(subject.what, str(error))
        return
    except UnusableError:
        return
    at_fault = (str(each.file).removeprefix(comparison.place) for each in outcome.findings)
    if len(outcome.findings) == known and not any(map(subject.files.fullmatch, at_fault)):
        (outcome.alike if differing else outcome.same).append(f"{what} ({how})" if how else what)
