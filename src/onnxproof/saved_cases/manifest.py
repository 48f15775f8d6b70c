"""The format of saved cases: a manifest, and a file for each tensor. It is versioned: add fields, never change one."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

import onnx
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from onnxproof.comparison.container_files import encoded, read_value
from onnxproof.comparison.ties import Ties
from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object
from onnxproof.core.report import MANIFEST_NAME, OriginalRecord, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import encodable
from onnxproof.core.values import unboxed
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.rules.noise import NoiseRule

FORMAT_VERSION = 1
SAVE_AGAIN = "Copy the folder again, or save the cases anew with --save-cases."

Limit = Annotated[float, Field(ge=0)]
# One folder and one name, so that no entry can lead out of the cases' folder.
FileName = Annotated[str, Field(pattern=r"^[a-z_]+[0-9]+/[a-z_]+[0-9]+\.(pb|data)$")]
_MARK = "saved by onnxproof"
_LARGEST_INLINE = 1 << 30  # protobuf cannot hold 2 GiB


class _Record(BaseModel):
    # JSON has no number for infinity.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")


class Tolerance(_Record):
    atol: Limit
    rtol: Limit


class SavedGraphSet(_Record):
    """One set of the graphs that were checked. The paths are relative to the manifest's folder."""

    first: str
    later: str | None = None
    encoder: str | None = None
    embedding: str | None = None
    image: str | None = None
    audio: str | None = None


class SavedCase(_Record):
    """`inputs`, and `outputs` for each step, give the file of each of the original's tensors.

    `limits` has each output's calibrated limits, from ever more careful measurements of the original's noise.
    `needs` names inputs that the graph lacked and that change the result. A case with a `rejection` has no outputs.
    `ties` says which rows may come in any order.
    """

    name: str
    inputs: dict[str, FileName]
    outputs: tuple[dict[str, FileName], ...]
    steps: tuple[Annotated[int, Field(gt=0)], ...]
    limits: dict[str, Annotated[tuple[Limit, ...], Field(min_length=1)]]
    essential: bool
    required: bool
    real: bool
    fresh: bool
    needs: tuple[str, ...] = ()
    rejection: str | None = None
    made_up: Annotated[int, Field(ge=0)] = 0
    ties: Ties | None = None


class Manifest(_Record):
    """`tolerances` are the user's, by output, and `least_limits` the calibrated limits that any case is allowed.

    `repeats` names the two cases that have the same input. `files` has each file's SHA-256.
    `saved_with` has the relative folders of the other networks and variants of the same run.
    """

    format_version: Literal[1]
    model: OriginalRecord
    graphs: tuple[SavedGraphSet, ...]
    name_map: dict[str, str]
    signature: Signature
    tolerances: dict[str, Tolerance]
    least_limits: dict[str, Limit]
    untested: tuple[Untested, ...]
    repeats: tuple[str, str]
    cases: tuple[SavedCase, ...]
    files: dict[FileName, str]
    rule: Annotated[AnyRule, Field(discriminator="name")] = NoiseRule()
    network: str = ""
    variant: str = ""
    saved_with: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _require_consistency(self) -> Self:
        names = [case.name for case in self.cases]
        outputs = {output.name for output in self.signature.outputs}
        inputs = {spec.name for spec in self.signature.inputs}
        _require(any(case.rejection is None for case in self.cases), "it lists no cases")
        _require(len(set(names)) == len(names), "two cases have one name")
        _require(len(set(self.repeats) & set(names)) == 2, "repeats does not name two of its cases")
        _require(bool(outputs), "its signature has no outputs")
        limited = outputs if isinstance(self.rule, NoiseRule) else set()
        _require(limited <= set(self.least_limits), "an output has no least limit")
        _require(self.network.isidentifier() or not self.network, "network is not a name")
        axes = {axis for spec in self.signature.inputs for axis in spec.shape if isinstance(axis, str)}
        _require(axes <= set(self.signature.axes), "an input has an axis that is not described")
        _require(all(axis.size > 0 for axis in self.signature.axes.values()), "an axis has no size")
        decoding = self.signature.decoding
        _require(decoding is None or decoding.tokens in inputs, "it decodes an input that it does not have")
        for case in self.cases:
            used = {file for tensors in (case.inputs, *case.outputs) for file in tensors.values()}
            _require(used <= set(self.files), f"a file of the case {case.name} has no hash")
            _require(decoding is None or decoding.tokens in case.inputs, f"the case {case.name} has no tokens")
            if case.rejection is None:
                _require(len(case.outputs) == max(len(case.steps), 1), f"the case {case.name} lacks a step")
                _require(all(case.outputs), f"a step of the case {case.name} has no outputs")
                given = {output.name for output in self.signature.outputs_of(case.inputs)}
                _require(given <= set(case.outputs[0]), f"the case {case.name} lacks an output")
                _require(limited & given <= {*case.limits, *self.tolerances}, f"the case {case.name} lacks a limit")
        return self


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def write_manifest(manifest: Manifest, folder: Path) -> None:
    text = Manifest.model_validate(encodable(manifest.model_dump())).model_dump_json(indent=1)
    (folder / MANIFEST_NAME).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    content = read_json_object(path)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise OnnxproofError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. Upgrade onnxproof."
        )
    try:
        return Manifest.model_validate_json(json.dumps(content))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        cause = f"{place}: {problem['msg']}" if place else problem["msg"].removeprefix("Value error, ")
        raise OnnxproofError(f"{path} is damaged ({cause}). {SAVE_AGAIN}") from error


def write_tensor(path: Path, name: str, array: Array) -> None:
    if array.nbytes <= _LARGEST_INLINE or array.dtype.hasobject:
        tensor = encoded(unboxed(array), name, _MARK)
    else:
        data = path.with_suffix(".data")
        array.tofile(data)
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.external_data.add(key="location", value=data.name)
        tensor.doc_string = _MARK
    path.write_bytes(tensor.SerializeToString())


def read_tensor(path: Path) -> Array:
    (array,) = read_value(path).values()
    return array


def is_marked_as_ours(path: Path) -> bool:
    return onnx.TensorProto(doc_string=_MARK).SerializeToString() in path.read_bytes()
