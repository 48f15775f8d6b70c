"""The options that say which model is meant, shared by the commands that take one."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "Model"

Framework = Annotated[
    str | None,
    typer.Option("--framework", metavar="NAME", help="pt, tf or onnx. Detected if not given.", rich_help_panel=_PANEL),
]
Task = Annotated[
    str | None,
    typer.Option(
        "--task", metavar="NAME", help="Such as text-classification. Inferred if not given.", rich_help_panel=_PANEL
    ),
]
LibraryName = Annotated[
    str | None,
    typer.Option(
        "--library-name",
        "--library",
        metavar="NAME",
        help="Such as transformers or timm. Detected if not given.",
        rich_help_panel=_PANEL,
    ),
]
Revision = Annotated[
    str | None,
    typer.Option("--revision", metavar="NAME", help="A branch, tag or commit on the Hub.", rich_help_panel=_PANEL),
]
Subfolder = Annotated[
    str,
    typer.Option(
        "--subfolder", metavar="PATH", help="Where the model is in the repository or folder.", rich_help_panel=_PANEL
    ),
]
CacheDir = Annotated[
    Path | None,
    typer.Option(
        "--cache_dir", "--cache-dir", metavar="PATH", help="Where to keep Hub downloads.", rich_help_panel=_PANEL
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token", metavar="TOKEN", help="A Hub token. Else HF_TOKEN or the stored login.", rich_help_panel=_PANEL
    ),
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Allow the checkpoint's own Python code to run.", rich_help_panel=_PANEL),
]
