"""A page with onnxruntime-web, and the graphs that are loaded in it. They share its memory, as a client's do."""

import re
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import Empty
from typing import Any

from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.report import Adapter, BrowserRun, Placement
from onnxproof.processes.limits import available_cores
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.runtimes.browser.chromium import Chromium
from onnxproof.runtimes.browser.installation import MODULE, Installation
from onnxproof.runtimes.browser.messages import decoded, encoded
from onnxproof.runtimes.browser.placement import placement_in
from onnxproof.runtimes.browser.server import PageServer
from onnxproof.runtimes.onnx_runtime import threads_allowed, without_preamble
from onnxproof.runtimes.session import UnsupportedError

_POLL_SECONDS = 0.2
_MOST_THREADS = 4
_NOT_IMPLEMENTED = "9"  # ONNX Runtime's status code
_STATUS = re.compile(r"ERROR_CODE: (\d+), ERROR_MESSAGE: (.*)", re.DOTALL)
_NO_FLOAT16 = "requires f16 but the device does not support it"
_EXHAUSTED = re.compile(r"bad_alloc|failed to allocate|allocation failed|out of memory", re.IGNORECASE)
_LOG_LINES_KEPT = 40


class Page:
    """`backend` is `wasm` or `webgpu`. Chromium writes under `scratch`, which the caller removes.

    `seconds` is the time that runs have taken inside the page, without the passing of their tensors.
    """

    def __init__(self, installation: Installation, backend: str, scratch: Path) -> None:
        self._backend, self._numbers = backend, count()
        self._placements: dict[Path, Placement] = {}
        self._threads = _threads()
        self.seconds = 0.0
        files = {name: Path(__file__).with_name(name) for name in ("page.html", "page.mjs")}
        files |= {f"ort/{path.name}": path for path in (installation.folder / "dist").iterdir() if path.is_file()}
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self._server = PageServer(files)
        stack.callback(self._server.close)
        folder = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        self._chromium = Chromium(installation.command, self._server.entrance, folder, with_gpu=backend == "webgpu")
        stack.callback(self._chromium.close)
        self._await_page(installation.command[0])
        started, _ = self._call("start", backend=backend, module=MODULE, threads=self._threads)
        self._browser = started["browser"]
        self.adapter = Adapter(**started["adapter"]) if started["adapter"] else None
        if backend == "webgpu" and self.adapter is None:
            raise OnnxproofError(
                f"{installation.command[0]} offers no WebGPU adapter. For one in software, set CHROMIUM to "
                f"'{installation.command[0]} --use-webgpu-adapter=swiftshader'. Or use --runtime wasm."
            )

    @property
    def record(self) -> BrowserRun:
        """Where the graphs have run so far."""
        return BrowserRun(
            runtime=self._backend,
            browser=self._browser,
            threads=self._threads,
            adapter=self.adapter,
            placements=tuple(self._placements.values()),
        )

    def load(self, path: Path, locations: Sequence[str] = (), on_cpu: Sequence[str] = ()) -> "PageSession":
        """`locations` are the graph's names for its external data. The nodes named in `on_cpu` stay off the GPU."""
        data = [{"path": each, "data": self._serve(path.parent / each)} for each in locations]
        graph = self._serve(path)
        try:
            loaded, _ = self._call("load", graph=graph, data=data, onCpu=list(on_cpu))
        except OutOfMemoryError as error:  # no larger machine would help
            raise WorkError(f"{error}. WebAssembly has 4 GB at most, so try a smaller variant", error.details) from None
        if loaded["unfit"]:
            raise UnsupportedError(
                f"onnxruntime-web cannot pass {loaded['unfit'][0]}, which is no tensor of a usual type"
            )
        self._threads = loaded["threads"]
        if self._backend == "webgpu" and (placement := placement_in(loaded["log"], path.name)):
            self._placements[path] = placement.model_copy(update={"kept_off_gpu": tuple(on_cpu)})
        return PageSession(self, graph, tuple(loaded["inputs"]))

    def run(self, graph: str, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        reply, results = self._call("run", feeds, graph=graph, outputs=list(outputs))
        self.seconds += reply["milliseconds"] / 1000
        return [results[name] for name in outputs]

    def unload(self, graph: str) -> None:
        self._call("unload", graph=graph)

    def _serve(self, path: Path) -> str:
        name = f"files/{next(self._numbers)}"
        self._server.files[name] = path
        return name

    def _await_page(self, program: str) -> None:
        if self._next_reply() is not None:
            return
        lines = self._chromium.last_words.strip().splitlines()
        cause = next((line for line in reversed(lines) if "FATAL" in line), lines[-1] if lines else "it said nothing")
        raise OnnxproofError(
            f"{program} ended before it showed a page: {first_line(RuntimeError(cause)).rstrip('.')}. Set CHROMIUM to "
            f"another browser or, if it has no sandbox here, as in a container, to '{program} --no-sandbox'."
        )

    def _call(self, command: str, tensors: Arrays | None = None, **fields: object) -> tuple[dict[str, Any], Arrays]:
        self._server.commands.put(encoded({"command": command, **fields}, tensors or {}))
        if (message := self._next_reply()) is None:  # WebAssembly cannot crash a page in another way
            raise OutOfMemoryError("the page died, as happens when memory runs out", self._chromium.last_words)
        reply, results = decoded(message)
        if "error" in reply:
            raise _error(reply["error"], reply["log"], trapped=reply["trapped"])
        return reply, results

    def _next_reply(self) -> bytes | None:
        while self._chromium.exit_code is None:
            with suppress(Empty):
                return self._server.replies.get(timeout=_POLL_SECONDS)
        return None


@dataclass(frozen=True)
class PageSession:
    """One graph in a page. onnxruntime-web takes only its `inputs`, which are without those that have a default."""

    page: Page
    graph: str
    inputs: tuple[str, ...]

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        return self.page.run(self.graph, outputs, {name: feeds[name] for name in self.inputs})


def _threads() -> int:
    """As onnxruntime-web chooses, but from the cores that this process may use."""
    return min(_MOST_THREADS, -(-available_cores() // 2), threads_allowed() or _MOST_THREADS)


def _error(message: str, log: Sequence[str], *, trapped: bool) -> WorkError:
    status, details = _STATUS.search(message), "\n".join([*log[-_LOG_LINES_KEPT:], message])
    cause = without_preamble(status[2] if status else message)
    if _EXHAUSTED.search(message):
        return OutOfMemoryError(f"the page ran out of memory ({cause})", details)
    if trapped:  # the runtime's memory is not to be trusted afterwards
        return ChildDiedError(f"WebAssembly trapped ({cause})", details)
    if _NO_FLOAT16 in message:
        return UnsupportedError("the graph computes in float16, and the WebGPU adapter lacks shader-f16", details)
    return (UnsupportedError if status and status[1] == _NOT_IMPLEMENTED else WorkError)(cause, details)
