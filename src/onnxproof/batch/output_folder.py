"""OUTPUT: held by one batch at a time, with the summary at its top."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxproof.batch.job_folder import write_whole
from onnxproof.core.batch_summary import Summary
from onnxproof.core.errors import OnnxproofError
from onnxproof.views.batch_summary import PAGE_MARK, summary_html

SUMMARY_JSON, SUMMARY_HTML = "summary.json", "summary.html"


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OnnxproofError(f"Cannot make the folder {output}: {error.strerror}. Give another OUTPUT.") from error
    with _locked(output):
        if os.path.lexists(output / SUMMARY_JSON):
            Summary.load(output / SUMMARY_JSON)
        page = output / SUMMARY_HTML
        if os.path.lexists(page) and not (page.is_file() and PAGE_MARK.encode() in page.read_bytes()):
            raise OnnxproofError(f"{page} is in the way, and no batch wrote it. Move it, or give another OUTPUT.")
        yield


def write_summary(summary: Summary, output: Path) -> None:
    write_whole(output / SUMMARY_JSON, summary.model_dump_json(indent=1) + "\n")
    write_whole(output / SUMMARY_HTML, summary_html(summary))


@contextmanager
def _locked(output: Path) -> Iterator[None]:
    """The lock ends with the process, so a crash leaves none behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(output, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OnnxproofError(
                    f"Another batch is writing to {output}. Wait for it, or give another OUTPUT."
                ) from None
        yield
    finally:
        os.close(descriptor)
