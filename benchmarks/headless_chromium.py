"""Drives headless Chromium over its DevTools pipe, for the report's image and for the tests of the page."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--hide-scrollbars",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
# Chromium reads commands from descriptor 3 and answers on 4.
_ON_STANDARD_STREAMS = ("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh")


class Tab:
    """`events` are all that the browser has announced since `show`."""

    def __init__(self, commands: IO[bytes], answers: IO[bytes]) -> None:
        self._commands, self._answers, self._unread = commands, answers, b""
        self._session: dict[str, str] = {}
        self.events: list[dict[str, Any]] = []
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable")

    def show(self, page: Path, width: int = 1000, scheme: str = "light") -> None:
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self._call("Page.navigate", url=page.resolve().as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self.events):
            self.events.append(self._receive())

    def evaluate(self, expression: str) -> Any:
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        if "exceptionDetails" in answer:
            raise RuntimeError(answer["result"]["description"])
        return answer["result"].get("value")

    def screenshot(self, down_to: str = "body", scale: float = 1) -> bytes:
        """A PNG, from the top of the page to the end of the element that `down_to` selects."""
        bottom = self.evaluate(f"document.querySelector({down_to!r}).getBoundingClientRect().bottom")
        clip = {"x": 0, "y": 0, "width": self.evaluate("innerWidth"), "height": bottom + 20, "scale": scale}
        return base64.b64decode(self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])

    def _call(self, method: str, **params: object) -> Any:
        self._commands.write(
            json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while "id" not in (message := self._receive()):
            self.events.append(message)
        if "error" in message:
            raise RuntimeError(f"{method}: {message['error']}")
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            if not (chunk := self._answers.read(1 << 20)):
                raise RuntimeError("Chromium has stopped.")
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def open_tab() -> Iterator[Tab]:
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if program is None:
        raise FileNotFoundError("There is no chromium on PATH. Install it, or set CHROMIUM to the browser's path.")
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # it does not start otherwise
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [*_ON_STANDARD_STREAMS, program, *_FLAGS, *as_root, f"--user-data-dir={profile}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as browser:
            assert browser.stdin and browser.stdout
            try:
                yield Tab(browser.stdin, browser.stdout)
            finally:
                browser.terminate()
