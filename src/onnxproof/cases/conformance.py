"""Checks the names and shapes that a user gives against the model's inputs."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature


def require_known(signature: Signature, source: str, names: Iterable[str]) -> None:
    known = [spec.name for spec in signature.inputs]
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {each}?" for each in get_close_matches(str(name).lower(), known, 1, 0.4))
            raise OnnxproofError(
                f"{source} has {name}, which is not an input. The inputs are: {', '.join(known)}.{hint}"
            )


def axis_sizes(signature: Signature, source: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each named axis, on which all the shapes must agree."""
    require_known(signature, source, shapes)
    sizes: dict[str, int] = {}
    for spec in (spec for spec in signature.inputs if spec.name in shapes):
        shape = shapes[spec.name]
        problem = f"{spec.name} in {source} has the shape {list(shape)}, and the model takes"
        wanted = f"[{', '.join(map(str, spec.shape))}]"
        if len(shape) != len(spec.shape):
            raise OnnxproofError(f"{problem} {len(spec.shape)} axes: {wanted}.")
        for axis, size in zip(spec.shape, shape, strict=True):
            if isinstance(axis, int) and axis != size:
                raise OnnxproofError(f"{problem} {wanted}.")
            if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                raise OnnxproofError(f"{problem} {wanted}, where its other inputs have a {axis} of {sizes[axis]}.")
    return sizes
