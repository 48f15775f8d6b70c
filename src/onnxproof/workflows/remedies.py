"""The remedies: each looks at an attempt that went wrong, and may give the recipe to try next."""

from collections.abc import Callable, Collection
from dataclasses import replace

from onnxproof.core.graph_names import PAST
from onnxproof.core.tasks import LANGUAGE_MODEL_ALONE
from onnxproof.exporters.faults import TraceError
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.matching import is_state, state_update
from onnxproof.workflows import tracing_remedies as tracing
from onnxproof.workflows.attempt import Attempt


def trace_anew(attempt: Attempt) -> Recipe | None:
    """The graph cache held a graph that does not suit these weights."""
    return replace(attempt.recipe, graph_cache=False) if attempt.build and attempt.build.from_graph_cache else None


def trace_every_layer(attempt: Attempt) -> Recipe | None:
    """Layers that looked alike may differ, so only a full trace is ever reported as a failure."""
    if not (attempt.build and attempt.build.record.repeated):
        return None
    note = f"All layers were traced, since the graph with repeated layers failed: {attempt.failure}"
    return replace(attempt.recipe, full_trace=True, graph_cache=False, notes=(*attempt.recipe.notes, note))


def leave_plain(attempt: Attempt) -> Recipe | None:
    """A layer that fitted a fused operator on the trace's example may do something else on other inputs."""
    if not attempt.recipe.fuse or attempt.recipe.variant.name:
        return None
    return replace(
        attempt.asked, fuse=False, notes=(f"Nothing is fused, since the fused graph failed: {attempt.failure}",)
    )


def leave_out_cache(attempt: Attempt) -> Recipe | None:
    """A decoder's state may defeat the tracer. Unless a task, flag or layout needs the cache, it can do without."""
    asked, decoding = attempt.asked, attempt.recipe.signature.decoding
    if not decoding or not decoding.cached or decoding.has_encoder or decoding.asked_cached or asked.fuse:
        return None
    if not (
        _defeats_the_tracer(attempt) or (attempt.build and attempt.checked and _has_states(attempt.checked.bundle))
    ):
        return None
    note = f"The export has no cache, so each step takes the whole sequence. With a cache it failed: {attempt.failure}"
    return replace(asked, signature=replace(asked.signature, decoding=replace(decoding, cached=False)), notes=(note,))


def fix_image_size(attempt: Attempt) -> Recipe | None:
    """The model's code may branch on height and width, which then cannot be dynamic."""
    signature = attempt.recipe.signature
    sizes = {name: signature.native_sizes[name] for name, axis in signature.dynamic_axes.items() if axis.kind == "side"}
    is_traced = attempt.build and attempt.build.is_traced
    if not sizes or not (_defeats_the_tracer(attempt) or (is_traced and attempt.depends_on_size)):
        return None
    size = " x ".join(map(str, sizes.values()))
    note = f"The image size is fixed at {size}, since the model cannot be exported for free sizes. {attempt.failure}"
    return replace(attempt.asked, signature=signature.with_fixed(sizes), notes=(note,))


def _defeats_the_tracer(attempt: Attempt) -> bool:
    """An operator that can be decomposed is no reason to give anything up."""
    return bool(attempt.error and not tracing.decompose_operator(attempt))


def search_for_bits(attempt: Attempt) -> Recipe | None:
    """The quantiser calibrates its rounding and spares the layers that do the harm, or spares more of them."""
    if not (attempt.can_search and attempt.misses_limits):
        return None
    notes = attempt.recipe.notes or (f"The plain recipe missed the limits, so a search followed: {attempt.failure}",)
    return replace(attempt.recipe, search_round=attempt.recipe.search_round + 1, notes=notes)


# Cheapest first. A remedy must stop applying to the recipes that it gives.
REMEDIES: tuple[Callable[[Attempt], Recipe | None], ...] = (
    trace_anew,
    tracing.raise_opset,
    trace_every_layer,
    leave_plain,
    leave_out_cache,
    tracing.trace_both_branches,
    fix_image_size,
    tracing.keep_numbers_traced,
    tracing.trace_at_other_sizes,
    tracing.decompose_operator,
    tracing.compile_module,
    tracing.trace_with_torchscript,
    tracing.keep_to_one_path,
    search_for_bits,
)


def next_remedy(attempt: Attempt) -> tuple[str, Recipe] | None:
    """A remedy's name and its recipe. None if the attempt did not go wrong, or no remedy is left."""
    tried = [each.recipe for each in attempt.earlier]
    found = ((remedy.__name__, remedy(attempt)) for remedy in REMEDIES if attempt.failure)
    return next(((name, recipe) for name, recipe in found if recipe and recipe not in tried), None)


def refuse_if_unrolled(attempt: Attempt, source: str, advice: str) -> None:
    """Raise if the graph fails only because the trace unrolled a Python loop over a dynamic size."""
    pins = attempt.build.pins if attempt.build else {}
    loops = {axis: pin for axis, pin in pins.items() if pin.kind == "loop"}
    if loops and attempt.depends_on_size and _fails_only_along(attempt, loops):
        axis, pin = next(iter(loops.items()))
        advice = advice or "Export it with --no-dynamic-axes, and flags such as --sequence_length."
        raise TraceError(f"{source} {pin.said_of(axis)}, so its graph is right only near the traced size. {advice}")


def _has_states(bundle: Bundle) -> bool:
    """Whether its cache is more than keys and values."""
    inputs = () if bundle.fault else (each.name for graph in bundle.graphs for each in graph.model.graph.input)
    return any(is_state(name, PAST) and state_update(name) == "replace" for name in inputs)


def refuse_if_media_fails(attempt: Attempt, source: str) -> None:
    """Raise if a multimodal model's float32 graphs are right on text alone, and no remedy has helped with the rest."""
    media = attempt.recipe.signature.media
    failed = attempt.failed_cases if attempt.can_retrace else ()
    if media and attempt.failure and failed and all(media.is_in(case.shapes) for case in failed):
        raise TraceError(
            f"{source} handles its {media.noun} in a way that its graphs cannot follow: "
            f"{attempt.failure.rstrip('.')}. {LANGUAGE_MODEL_ALONE}"
        )


def _fails_only_along(attempt: Attempt, axes: Collection[str]) -> bool:
    signature, usual = attempt.recipe.signature, attempt.recipe.signature.usual_sizes
    findings = attempt.checked.check.findings if attempt.checked else ()
    failed = [signature.sizes_of(case.shapes) for case in attempt.failed_cases]
    return all(each.axis in axes for each in findings if each.kind == "frozen_axis") and all(
        any(sizes.get(axis) != usual.get(axis) for axis in axes) for sizes in failed
    )
