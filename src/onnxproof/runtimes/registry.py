"""The runtimes that can be named: our own, and those that other packages add through an entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from onnxproof.core.errors import MissingExtraError, OnnxproofError, first_line, not_installed
from onnxproof.runtimes.browser.installation import PACKAGE, Installation, find_installation
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.runtimes.providers import CPU, Provider, choose_provider, with_options
from onnxproof.runtimes.session import CheckedSession, Opener, Session

ENTRY_POINT_GROUP = "onnxproof.runtimes"
WASM, WEBGPU = "wasm", "webgpu"
_IN_BROWSER = {WASM: 5, WEBGPU: 500}  # each with its slowness. Most machines that test have only a GPU in software.


@dataclass(frozen=True)
class RunOptions:
    """How the user wants the graphs run and bound.

    `names` maps a graph's tensor names to the original's: a mapping, or strings `ONNX_NAME=NAME`.
    `provider_options` has the same two forms."""

    runtimes: Sequence[str] = ()
    provider: str | None = None
    device: str | None = None
    names: Mapping[str, str] | Sequence[str] = ()
    provider_options: Mapping[str, object] | Sequence[str] = ()
    custom_ops: Sequence[Path] = ()
    ort_web: Path | None = None


@dataclass(frozen=True)
class Runtime:
    """What can run a graph. `target` names its opener as an entry point does."""

    name: str
    target: str
    package: str
    provider: Provider | None = None
    slowness: float = 1.0  # how many times its work counts in the budget
    generates: bool = False  # it takes a folder and tokens, and runs the loop itself
    web: Installation | None = None  # it runs in a browser, whose page opens the graphs

    @property
    def label(self) -> str:
        return f"{self.name} ({self.provider.name})" if self.provider and self.provider != CPU else self.name

    @property
    def is_built_in(self) -> bool:
        return self.name in _BUILT_IN or self.name in _IN_BROWSER

    @property
    def compiles(self) -> bool:
        """Whether a new shape may take long, as on TensorRT and for WebGPU's shaders."""
        return self.provider not in (None, CPU) or self.name == WEBGPU

    def open(self, path: Path) -> Session:
        if self.provider:
            return OnnxRuntimeSession(path, self.provider)
        return CheckedSession(self.name, self.opener(), path)

    def opener(self) -> Opener:
        advice = f"Reinstall {self.package}, or choose another --runtime."
        try:
            opener: Opener = EntryPoint(self.name, self.target, ENTRY_POINT_GROUP).load()
        except Exception as error:
            raise OnnxproofError(
                f"The runtime {self.name} cannot be loaded from {self.target}: {first_line(error)}. {advice}"
            ) from error
        if not callable(opener):
            raise OnnxproofError(f"The runtime {self.name} names {self.target}, which cannot be called. {advice}")
        return opener


DEFAULT_RUNTIME = Runtime("onnxruntime", f"{__package__}.onnx_runtime:OnnxRuntimeSession", "onnxruntime", CPU)
GENAI_RUNTIME = Runtime("genai", f"{__package__}.genai_runtime:GenaiModel", "onnxruntime-genai", generates=True)
_EXTRAS = {"openvino": "openvino", "genai": "onnxruntime_genai"}  # each with its module
_BUILT_IN = {
    runtime.name: runtime
    for runtime in (
        DEFAULT_RUNTIME,
        Runtime("reference", f"{__package__}.reference_evaluator:ReferenceSession", "onnx", slowness=25),
        Runtime("openvino", f"{__package__}.openvino_runtime:OpenVinoSession", "openvino"),
        GENAI_RUNTIME,
    )
}


def choose_runtimes(options: RunOptions) -> tuple[Runtime, ...]:
    """The runtimes that were asked for. Raises if one is unknown or not installed. It loads none of them."""
    names = dict.fromkeys(name.strip().lower() for name in options.runtimes or [DEFAULT_RUNTIME.name])
    runtimes = [_BUILT_IN.get(name) or _in_browser(name, options.ort_web) or _added(name) for name in names]
    if options.ort_web and not any(each.web for each in runtimes):
        raise OnnxproofError("--ort-web is for the browser. Add --runtime wasm or --runtime webgpu, or drop it.")
    for name in (name for name in names if name in _EXTRAS and find_spec(_EXTRAS[name]) is None):
        raise MissingExtraError.of(name, f"--runtime {name}")
    if DEFAULT_RUNTIME in runtimes and find_spec("onnxruntime") is None:
        raise not_installed("onnxruntime")
    provider = with_options(choose_provider(options.provider, options.device), options.provider_options)
    if provider != CPU and DEFAULT_RUNTIME not in runtimes:
        raise OnnxproofError("--provider and --device apply to ONNX Runtime alone. Add --runtime onnxruntime.")
    return tuple(replace(runtime, provider=provider) if runtime.provider else runtime for runtime in runtimes)


def _in_browser(name: str, ort_web: Path | None) -> Runtime | None:
    if name not in _IN_BROWSER:
        return None
    return Runtime(name, "", PACKAGE, slowness=_IN_BROWSER[name], web=find_installation(name, ort_web))


def _added(name: str) -> Runtime:
    points = entry_points(group=ENTRY_POINT_GROUP)
    named = (point for point in points if point.name.lower() == name)
    found = {point.value: point.dist.name if point.dist else point.module for point in named}
    if len(found) > 1:
        raise OnnxproofError(f"{' and '.join(sorted(found.values()))} each add a runtime {name}. Uninstall one.")
    if found:
        return Runtime(name, *found.popitem())
    known = list(dict.fromkeys([*_BUILT_IN, *_IN_BROWSER, *sorted(point.name.lower() for point in points)]))
    near = "".join(f" Did you mean {each}?" for each in get_close_matches(name, known, 1, cutoff=0.5))
    raise OnnxproofError(f"Unknown runtime '{name}'.{near} Choose from: {', '.join(known)}.")
