"""ONNX Runtime's execution providers: which one the user means, and what makes it compute in float32."""

import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from typing import Any

from onnxproof.core.errors import OnnxproofError, explained

_SUFFIX = "ExecutionProvider"
_CUDA = f"CUDA{_SUFFIX}"
_TENSORRT = (f"Tensorrt{_SUFFIX}", f"NvTensorRTRTX{_SUFFIX}")
_ON_CUDA_DEVICES = (_CUDA, *_TENSORRT)
# By default these keep 10 bits of a float32's 23, so that every correct graph would fail.
_IN_FLOAT32 = {
    _CUDA: {"use_tf32": "0"},
    # Only an ML program keeps its types on the GPU, and the Neural Engine has no float32.
    f"CoreML{_SUFFIX}": {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"},
    f"QNN{_SUFFIX}": {"enable_htp_fp16_precision": "0"},
}
_TF32_SWITCH = "NVIDIA_TF32_OVERRIDE"  # TensorRT has no option for it
_PLUG_IN_PACKAGE = re.compile(r"onnxruntime_(ep_\w+|qnn)")


@dataclass(frozen=True)
class Provider:
    name: str
    device_id: int | None = None
    given: tuple[tuple[str, str], ...] = ()  # the user's options
    plug_in: str = ""  # the module that has its library, unless it is built in

    @property
    def options(self) -> dict[str, str]:
        device = {} if self.device_id is None else {"device_id": str(self.device_id)}
        return _IN_FLOAT32.get(self.name, {}) | device | dict(self.given)

    @property
    def environment(self) -> dict[str, str]:
        return {_TF32_SWITCH: os.environ.get(_TF32_SWITCH, "0")} if self.name in _TENSORRT else {}

    @property
    def settings(self) -> dict[str, object]:
        """For the report: the verdict holds for a client that sets the same."""
        options = _IN_FLOAT32.get(self.name, {}) | dict(self.given)
        known = {"provider_options": options, "provider_environment": self.environment, "plug_in": self.plug_in}
        return {name: value for name, value in known.items() if value}

    def prepare(self, session_options: Any) -> list[tuple[str, dict[str, str]]] | None:
        """Load what it needs, and give a session's `providers`. A plug-in goes into the session's options instead."""
        library = imported_onnxruntime()
        os.environ.update(self.environment)
        if self.name in _ON_CUDA_DEVICES:
            library.preload_dlls()  # pip puts CUDA and cuDNN where the system does not look
        if not self.plug_in:
            return [(self.name, self.options)]
        _register(self.plug_in)
        devices = [each for each in library.get_ep_devices() if each.ep_name == self.name][self.device_id or 0 :]
        if not devices:
            raise OnnxproofError(
                f"{self.plug_in} finds no device for {self.name} here. Check its driver, or choose another --provider."
            )
        session_options.add_provider_for_devices(devices[:1], self.options)
        return None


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
    built_in = library.get_available_providers()
    plug_ins = {name: module for name, module in _plug_ins().items() if name not in built_in}
    available = [*built_in, *plug_ins]
    name = _CUDA if provider is None else _full_name(provider, [*available, *library.get_all_providers()])
    if device is not None and on_cuda != (name in _ON_CUDA_DEVICES):
        raise OnnxproofError(f"--device {device} contradicts --provider {name}. Drop either.")
    if name not in available:
        gpu_build = "onnxruntime-gpu (first uninstall both it and onnxruntime, which overwrite each other)"
        package = gpu_build if name in _ON_CUDA_DEVICES else "a build or a plug-in that has it"
        raise OnnxproofError(
            f"The installed ONNX Runtime has no {name}, only {', '.join(available)}. Install {package}, "
            f"or leave out {'--device' if provider is None else '--provider'}."
        )
    return Provider(name, device_id, plug_in=plug_ins.get(name, ""))


def _plug_ins() -> dict[str, str]:
    """The module of each provider that is installed as a package of its own."""
    found = {}
    for module in (each.name for each in pkgutil.iter_modules() if _PLUG_IN_PACKAGE.fullmatch(each.name)):
        with explained(f"The plug-in {module} cannot be imported", "Install it again, or remove it."):
            if name_of := getattr(import_module(module), "get_ep_name", None):
                found[name_of()] = module
    return found


@cache
def _register(module: str) -> None:
    with explained(f"ONNX Runtime cannot load the plug-in {module}", "Check its driver and its version."):
        imported_onnxruntime().register_execution_provider_library(module, import_module(module).get_library_path())


def with_options(provider: Provider, given: Mapping[str, object] | Sequence[str]) -> Provider:
    """`given` is a mapping, or strings `KEY=VALUE`."""
    words = [f"{key}={value}" for key, value in given.items()] if isinstance(given, Mapping) else given
    options = {key.strip(): value for key, _, value in (word.partition("=") for word in words)}
    if wrong := [word for word in words if "=" not in word or not word.partition("=")[0].strip()]:
        raise OnnxproofError(f"--provider-option is '{wrong[0]}'. Give KEY=VALUE, as in gpu_mem_limit=2147483648.")
    if options and provider == CPU:
        raise OnnxproofError("ONNX Runtime's CPU provider would ignore --provider-option. Add --provider, or drop it.")
    if provider.device_id is not None and options.get("device_id") not in (None, str(provider.device_id)):
        raise OnnxproofError(f"--device contradicts --provider-option device_id={options['device_id']}. Drop either.")
    return replace(provider, given=tuple(options.items()))


def _device(device: str | None) -> tuple[bool, int | None]:
    match = re.fullmatch(r"cpu|(cuda)(?::([0-9]{1,4}))?", "cpu" if device is None else device.strip().lower())
    if match is None:
        raise OnnxproofError(f"Unknown device '{device}'. Give cpu, cuda, or cuda:N with the number of a GPU.")
    return bool(match[1]), int(match[2]) if match[2] else None


def _full_name(given: str, known: list[str]) -> str:
    """The provider with that name in any case, or with a start of it that only one provider has."""
    short = {name.removesuffix(_SUFFIX).lower(): name for name in known}
    wanted = given.strip().lower().removesuffix(_SUFFIX.lower())
    matches = [wanted] if wanted in short else [name for name in short if wanted and name.startswith(wanted)]
    if len(matches) == 1:
        return short[matches[0]]
    near = matches or get_close_matches(wanted, short, 1)
    advice = f"Did you mean {' or '.join(near)}?" if near else f"Choose from: {', '.join(short)}."
    raise OnnxproofError(f"Unknown provider '{given}'. {advice}")
