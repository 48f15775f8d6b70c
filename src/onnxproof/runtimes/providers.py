"""From `--provider` and `--device` to one of ONNX Runtime's execution providers."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxproof.core.errors import OnnxproofError

_SUFFIX = "ExecutionProvider"
_CUDA = f"CUDA{_SUFFIX}"
_ON_CUDA_DEVICES = (_CUDA, f"Tensorrt{_SUFFIX}", f"NvTensorRTRTX{_SUFFIX}")


@dataclass(frozen=True)
class Provider:
    name: str
    device_id: int | None = None

    @property
    def options(self) -> dict[str, str]:
        # TF32 keeps 10 bits of a float32's 23, so that every correct graph would fail.
        options = {"use_tf32": "0"} if self.name == _CUDA else {}
        return options if self.device_id is None else options | {"device_id": str(self.device_id)}


CPU = Provider(f"CPU{_SUFFIX}")


def imported_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def choose_provider(provider: str | None, device: str | None) -> Provider:
    on_cuda, device_id = _device(device)
    if provider is None and not on_cuda:
        return CPU
    library = imported_onnxruntime()
    available = library.get_available_providers()
    name = _CUDA if provider is None else _full_name(provider, [*available, *library.get_all_providers()])
    if device is not None and on_cuda != (name in _ON_CUDA_DEVICES):
        raise OnnxproofError(f"--device {device} contradicts --provider {name}. Drop either.")
    if name not in available:
        package = "onnxruntime-gpu in place of onnxruntime" if name in _ON_CUDA_DEVICES else "a build that has it"
        raise OnnxproofError(
            f"The installed ONNX Runtime has no {name}, only {', '.join(available)}. Install {package}, "
            f"or leave out {'--device' if provider is None else '--provider'}."
        )
    return Provider(name, device_id)


def _device(device: str | None) -> tuple[bool, int | None]:
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]{1,4}))?", "cpu" if device is None else device.strip().lower())
    if match is None:
        raise OnnxproofError(f"Unknown device '{device}'. Give cpu, cuda, or cuda:N with the number of a GPU.")
    return bool(match[1]), int(match[2]) if match[2] else None


def _full_name(given: str, known: list[str]) -> str:
    """The whole name in any case, or a start of it that only one provider has."""
    short = {name.removesuffix(_SUFFIX).lower(): name for name in known}
    wanted = given.strip().lower().removesuffix(_SUFFIX.lower())
    matches = [wanted] if wanted in short else [name for name in short if wanted and name.startswith(wanted)]
    if len(matches) == 1:
        return short[matches[0]]
    near = matches or get_close_matches(wanted, short, 1)
    advice = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {', '.join(short)}."
    raise OnnxproofError(f"Unknown provider '{given}'. {advice}")


_FEATURES = (
    *("avx2", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "avx512_fp16"),
    *("asimddp", "i8mm", "asimdhp"),
)


def cpu_features() -> str:
    """Those that decide which int8 and float16 kernels run. Only Linux lists them in a file."""
    try:
        words = set(Path("/proc/cpuinfo").read_text(errors="replace").split())
    except OSError:
        return "unknown"
    return " ".join(feature for feature in _FEATURES if feature in words) or "none"
