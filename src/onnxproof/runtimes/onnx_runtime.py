"""Runs a graph on ONNX Runtime, on the execution provider that `--provider` and `--device` name, and on no other."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from onnxproof.core import wire
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import DATA_SUFFIX
from onnxproof.core.text import some_of
from onnxproof.core.values import boxed, is_narrow, unboxed
from onnxproof.processes.inherited import operator_libraries
from onnxproof.processes.limits import available_memory
from onnxproof.runtimes.providers import CPU, Provider, imported_onnxruntime
from onnxproof.runtimes.session import UnreadError, UnsupportedError

_FEATURES = (
    *("avx2", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "avx512_fp16"),
    *("asimddp", "i8mm", "asimdhp"),
)
# Packing copies every weight out of the mapped file. Without it, results are the same and come later.
_MEMORY_SHARE_FOR_PACKING = 0.25
_ERRORS_ONLY, _FATAL_ONLY = 3, 4
_MANY_ENTRIES, _SMALL_FILE = 20_000, range(1 << 19, 1 << 26)
_NARROW_TYPE = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")
# Before the cause come a status code, the file's path, and a place in the C++ source with its function's signature.
_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(cc|h):\d+ [^()]*\([^()]*\)(::<\S*>| const| \[with [^]]*\])* "
)


def cpu_features() -> str:
    """The processor's features that decide which int8 and float16 kernels run. Only Linux lists them in a file."""
    try:
        words = set(Path("/proc/cpuinfo").read_text(errors="replace").split())
    except OSError:
        return "unknown"
    return " ".join(feature for feature in _FEATURES if feature in words) or "none"


def threads_allowed() -> int:
    """0 if any number is. ONNX Runtime does not read the variable by which a batch gives each job its cores."""
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(threads), os.cpu_count() or 1) if threads.isdecimal() else 0


def register_custom_operators(options: Any) -> None:
    """Add the libraries of `--custom-ops` to a session's options."""
    for library in operator_libraries.get():
        try:
            options.register_custom_ops_library(os.fspath(_NativePath(library)))
        except Exception as error:  # its errors have no common base
            raise OnnxproofError(
                f"ONNX Runtime cannot use --custom-ops {library}: {_cause(error).rstrip('.')}. "
                "Give a shared library that exports RegisterCustomOps, built for this machine."
            ) from error


class LoadError(RuntimeError):
    """ONNX Runtime refuses a graph for another reason than a limit of its own."""


@dataclass(frozen=True)
class _NativePath:
    """A path as ONNX Runtime takes it. One that is not UTF-8 must be bytes, and bare bytes would be a whole model."""

    path: Path

    def __fspath__(self) -> Any:
        return os.fsencode(self.path) if re.search("[\udc80-\udcff]", str(self.path)) else str(self.path)


def without_preamble(message: str) -> str:
    """The gist of one of ONNX Runtime's messages."""
    return first_line(RuntimeError(_PREAMBLE.sub("", message)))


def _cause(error: Exception) -> str:
    text = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
    return without_preamble(text)


def _lacking(error: Exception) -> str:
    advice = "Upgrade the runtime, choose another --provider or --runtime, or export in another type or opset."
    return f"{_cause(error).rstrip('.')}. {advice}"


class OnnxRuntimeSession:
    """A graph on ONNX Runtime. `content` stands in for the file's own, with its external data beside `path`.

    The graph is written to `save_as` as the runtime has read it. `remark` says what an accelerator left to the CPU.
    """

    def __init__(
        self,
        path: Path,
        provider: Provider = CPU,
        *,
        optimised: bool = True,
        content: bytes | None = None,
        save_as: Path | None = None,
    ) -> None:
        onnxruntime = imported_onnxruntime()
        self._provider, self._path = provider, path
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = threads_allowed()
        register_custom_operators(options)
        data = path.with_name(path.name + DATA_SUFFIX)
        if data.is_file() and data.stat().st_size > _MEMORY_SHARE_FOR_PACKING * available_memory():
            options.add_session_config_entry("session.disable_prepacking", "1")
        if provider == CPU and _is_long_and_light(path):
            # ONNX Runtime drops each weight from its graph by a linear search, unless it has to save that graph.
            options.optimized_model_filepath, options.log_severity_level = os.devnull, _ERRORS_ONLY
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = _FATAL_ONLY  # originals are tried at sizes that they may refuse
        if content is None and _has_data_behind_links(path):
            from onnxproof.runtimes.linked_model import load_linked  # imports onnx

            model, path = load_linked(path)
            content = model.SerializeToString()
        if content is not None:
            folder = os.fspath(_NativePath(path.parent))
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        elif wire.is_ort_format(path):
            options.add_session_config_entry("session.load_model_format", "ORT")
        if save_as:
            options.optimized_model_filepath = os.fspath(_NativePath(save_as))
        if provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = provider.prepare(options)
        try:
            self._session = onnxruntime.InferenceSession(
                content or _NativePath(path), options, providers=providers, enable_fallback=0
            )
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
            raise UnsupportedError(_lacking(error)) from error
        except MemoryError:
            raise
        except Exception as error:  # its errors have no common base
            from onnxproof.runtimes.onnx_runtime_limits import unknown_to_runtime  # imports onnx, which is slow

            if limit := unknown_to_runtime(onnxruntime, path, content, _cause(error)):
                raise UnreadError(limit) from error
            raise LoadError(_cause(error)) from error
        self._session.disable_fallback()
        self._narrow_outputs = {name for name, kind in self.output_types.items() if _NARROW_TYPE.fullmatch(kind)}
        self.remark = ""
        if provider != CPU:
            self._require_provider()
            self.remark = self._share_of_provider()

    @property
    def output_types(self) -> dict[str, str]:
        return {output.name: output.type for output in self._session.get_outputs()}

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        try:
            if self._narrow_outputs.intersection(outputs) or any(is_narrow(each.dtype) for each in feeds.values()):
                results = self._run_narrow(outputs, feeds)
            else:
                results = self._session.run(list(outputs), {name: unboxed(each) for name, each in feeds.items()})
        except imported_onnxruntime().capi.onnxruntime_pybind11_state.NotImplemented as error:
            raise UnsupportedError(_lacking(error)) from error
        if self._provider != CPU:
            self._require_provider()
        return list(map(boxed, results))

    def _run_narrow(self, outputs: Sequence[str], feeds: Arrays) -> list[Array]:
        from onnxproof.runtimes.onnx_runtime_values import from_ort_value, to_ort_value  # imports onnx

        kinds = [kind for name, kind in self.output_types.items() if name in outputs]
        has_numbers_only = all(kind.startswith("tensor(") and kind != "tensor(string)" for kind in kinds)
        if not has_numbers_only or any(each.dtype.hasobject for each in feeds.values()):
            raise UnsupportedError(
                "ONNX Runtime's Python binding cannot pass a type such as bfloat16 or int4 in one run with strings or "
                "sequences. Cast that input or output to float32."
            )
        values = {name: to_ort_value(imported_onnxruntime(), array) for name, array in feeds.items()}
        return list(map(from_ort_value, self._session.run_with_ort_values(list(outputs), values)))

    def _require_provider(self) -> None:
        if self._provider.name not in (active := self._session.get_providers()):
            raise OnnxproofError(
                f"ONNX Runtime fell back from {self._provider.name} to {active[0]}. "
                "Check that provider's device, driver and libraries; --verbose shows ONNX Runtime's reason."
            )

    def _share_of_provider(self) -> str:
        """Refuses a provider that takes no node. It may leave some to the CPU, as CUDA does with shapes."""
        parts = self._session.get_provider_graph_assignment_info()
        taken = sum(len(part.get_nodes()) for part in parts if part.ep_name == self._provider.name)
        left = Counter(node.op_type for part in parts if part.ep_name == CPU.name for node in part.get_nodes())
        if not taken:
            raise OnnxproofError(
                f"{self._provider.name} takes no node of {self._path.name}, so ONNX Runtime would fall back to the "
                "CPU for all of it. Choose another --provider."
            )
        rest = f", and left {left.total()} to the CPU: {some_of((kind for kind, _ in left.most_common()), 6)}"
        share = f"{taken} of the {taken + left.total()} nodes of {self._path.name}"
        return f"{self._provider.name} took {share}{rest if left else ''}."


def _has_data_behind_links(path: Path) -> bool:
    """Whether a link leads to a graph with external data. ONNX Runtime refuses that if the data's leads elsewhere."""
    if not path.is_symlink() or wire.is_ort_format(path):
        return False
    with suppress(OSError, ValueError), path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        return data.find(b"\x0a\x08location", 0) >= 0
    return False


def _is_long_and_light(path: Path) -> bool:
    """Whether a graph has tens of thousands of nodes and weights, in a small file with no external data."""
    # ONNX Runtime says what is wrong with a file that cannot be read.
    with suppress(OSError, ValueError), path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        if len(data) in _SMALL_FILE:
            graphs = [field for field in wire.fields(data, 0, len(data)) if field.number == wire.MODEL_GRAPH]
            entries = sum(1 for graph in graphs for _ in wire.fields(data, graph.body, graph.end))
            return entries > _MANY_ENTRIES and data.find(b"location", 0) < 0
    return False
