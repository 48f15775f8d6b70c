"""`onnxproof detect`."""

from typing import Annotated

import typer

from onnxproof.cli.hub_flags import CacheDir, Framework, LibraryName, Revision, Subfolder, Task, Token, TrustRemoteCode


def detect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a weights file, a Hub name or a Hub URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    framework: Framework = None,
    task: Task = None,
    library_name: LibraryName = None,
    revision: Revision = None,
    subfolder: Subfolder = "",
    cache_dir: CacheDir = None,
    token: Token = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show a model's framework, library and task, and the evidence for each."""
    from onnxproof.core.checkpoint import HubOptions
    from onnxproof.detection.detect import detect_checkpoint
    from onnxproof.views.checkpoint import checkpoint_json, checkpoint_text

    hub = HubOptions(revision, subfolder, cache_dir, token, trust_remote_code)
    checkpoint = detect_checkpoint(model, hub, framework=framework, library=library_name, task=task)
    typer.echo(checkpoint_json(checkpoint) if as_json else checkpoint_text(checkpoint))
