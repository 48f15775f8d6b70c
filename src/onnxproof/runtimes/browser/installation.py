"""Finds the browser and the onnxruntime-web that the graphs are to run in."""

import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import real_path
from onnxproof.core.json_files import read_json_object

PACKAGE = "onnxruntime-web"
MODULE = "ort.webgpu.min.mjs"  # `onnxruntime-web/webgpu`, which transformers.js imports for both back ends
_CLIENT = "@huggingface/transformers"
_PROGRAMS = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
)


@dataclass(frozen=True)
class Installation:
    """The `command` that starts Chromium, and the `folder` and `version` of onnxruntime-web."""

    command: tuple[str, ...]
    folder: Path
    version: str


def find_installation(runtime: str, ort_web: Path | None) -> Installation:
    """Raises, with the command that installs it, if either is missing."""
    folder = _given_package(ort_web) if ort_web else next(filter(_is_package, _nearby_packages()), None)
    if folder is None:
        raise OnnxproofError(
            f"--runtime {runtime} needs {PACKAGE}, and no node_modules in {Path.cwd()} or above has it. "
            f"Install it there with: npm install {PACKAGE} (or name its folder with --ort-web)."
        )
    version = str(read_json_object(folder / "package.json").get("version"))
    if not (folder / "dist" / MODULE).is_file():
        raise OnnxproofError(
            f"{PACKAGE} {version} in {folder} has no dist/{MODULE}. Upgrade it with: npm install {PACKAGE}@latest"
        )
    return Installation(_chromium(runtime), folder, version)


def _given_package(given: Path) -> Path:
    folder = real_path(given)
    places = (folder, *_packages_in(folder), *_packages_in(folder / "node_modules"))
    if found := next(filter(_is_package, places), None):
        return found
    raise OnnxproofError(
        f"--ort-web {given} is not the folder of {PACKAGE}, nor of a project that has it. "
        f"Install it there with: npm install --prefix {shlex.quote(str(given))} {PACKAGE}"
    )


def _nearby_packages() -> Iterator[Path]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        yield from _packages_in(folder / "node_modules")


def _packages_in(modules: Path) -> Iterator[Path]:
    """The copy that transformers.js would import comes first. npm may nest that, and pnpm links it from a store."""
    client = real_path(modules / _CLIENT)
    yield from (client / "node_modules" / PACKAGE, client.parent.parent / PACKAGE, modules / PACKAGE)


def _is_package(folder: Path) -> bool:
    manifest = folder / "package.json"
    return os.path.isfile(manifest) and read_json_object(manifest).get("name") == PACKAGE  # noqa: PTH113


def _chromium(runtime: str) -> tuple[str, ...]:
    if setting := os.environ.get("CHROMIUM", "").strip():
        try:
            name, *flags = [setting] if shutil.which(setting) else shlex.split(setting)
        except ValueError:
            name, flags = setting, []
        if program := shutil.which(name):
            return (program, *flags)
        raise OnnxproofError(
            f"CHROMIUM is '{setting}', which is no program. Set it to the browser's path, or unset it."
        )
    if program := next(filter(None, map(shutil.which, _PROGRAMS)), None):
        return (program,)
    raise OnnxproofError(
        f"--runtime {runtime} needs Chromium or Chrome, and there is none on the PATH. Install one "
        "(on Debian: apt-get install chromium), or set CHROMIUM to its path."
    )
