"""Starts a headless Chromium that reaches nothing but loopback, and writes only to one folder."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from onnxproof.runtimes.browser.server import HOST

_FLAGS = (
    "--headless",
    "--no-first-run",
    "--disable-extensions",
    "--password-store=basic",
    "--use-mock-keychain",
    # Every other name and address fails to resolve, and no proxy resolves one in its place.
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-breakpad",
    "--disable-quic",
    "--disable-sync",
    # Each of these would start a process or load a page of its own.
    "--disable-features=MediaRouter,OptimizationHints,SpareRendererForSitePerProcess,Translate,InitialWebUI,"
    "PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIReloadButton",
    "--disable-renderer-backgrounding",
    "--js-flags=--wasm-lazy-validation",  # a graph uses a small part of the runtime's 27 MB
)
_LONGEST_TEMPORARY_PATH = 55  # Chromium makes a socket under it, whose whole path may have 103 bytes
_LOG_BYTES = 4000


class Chromium:
    """It stays in this process's group, so that it is killed with the child that started it."""

    def __init__(self, command: Sequence[str], url: str, folder: Path, *, with_gpu: bool) -> None:
        self._log = folder / "log"
        flags = [*_FLAGS, *(_gpu_flags() if with_gpu else ["--disable-gpu"]), f"--user-data-dir={folder / 'profile'}"]
        if sys.platform != "win32" and os.geteuid() == 0:
            flags.append("--no-sandbox")  # it does not start otherwise
        places = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"), str(folder))
        places["TMPDIR"] = str(folder) if len(os.fsencode(folder)) <= _LONGEST_TEMPORARY_PATH else "/tmp"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [command[0], *flags, *command[1:], url],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | places,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def last_words(self) -> str:
        return self._log.read_bytes()[-_LOG_BYTES:].decode(errors="replace")

    def close(self) -> None:
        if self.exit_code is None:
            with suppress(psutil.Error):
                for process in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
            self._process.kill()
            self._process.wait()


def _gpu_flags() -> list[str]:
    """The machine's GPU where Chromium can reach it, and else SwiftShader, a GPU in software."""
    has_display = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
    return ["--enable-unsafe-webgpu", "--enable-unsafe-swiftshader", *["--enable-gpu"] * has_display]
