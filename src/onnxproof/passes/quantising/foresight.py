"""Refuses, from the original's weights alone and before any tracing, what no quantisation could do."""

from difflib import get_close_matches

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions
from onnxproof.core.tasks import TASKS
from onnxproof.passes.quantising.storage import MEGABYTE, name_matches
from onnxproof.sources.opening import OpenNetwork
from onnxproof.sources.original import Original

_SURELY_USED = 0.9  # of the weights: a checkpoint may hold a head or a pooler that the task has no use for


def require_possible(network: OpenNetwork, options: ExportOptions) -> None:
    if not (options.keep_float or options.max_size):
        return
    names, values = network.reference.call(_weights)
    # A pattern may be meant for another network of a pipeline, and some originals name their weights in other ways.
    if not network.network.name and network.network.backend.inspector != "none":
        for pattern in options.keep_float:
            if not any(name_matches(name, pattern) for name in names):
                modules = [name.removesuffix(".weight") for name in names]
                example = next(iter(get_close_matches(pattern, modules, 1, 0)), "encoder.layer.0")
                raise OnnxproofError(
                    f"--keep-float {pattern} matches no layer of {network.source}. Give parts of a module's path, as "
                    f"in {example}; * stands for anything."
                )
    bits = max(4 if each.storage == "q4" else 8 for each in options.variants if each.storage)
    least = _SURELY_USED * values * bits / 8 / MEGABYTE
    task = TASKS.get(network.network.checkpoint.task or "")
    if options.max_size and options.max_size < least and not (task and task.tower):  # the other tower is left out
        advice = "Raise it." if bits == 4 else "Raise it, or use --quantize q4."
        raise OnnxproofError(
            f"--max-size is {options.max_size:g} MB, and {network.source} takes over {least:.3g} MB in {bits} bits. "
            f"{advice}"
        )


def _weights(original: Original) -> tuple[list[str], int]:
    """The names of the layers' weights and modules, and their number of values, with tied ones counted once."""
    layers = [each for each in original.weights() if each.values.ndim > 1 and not each.folded_with]
    sizes = {each.values.ctypes.data: each.values.size for each in layers}
    return [name for each in layers for name in (each.key, *each.aliases)], sum(sizes.values())
