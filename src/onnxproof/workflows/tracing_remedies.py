"""The remedies that change how a PyTorch model's code is traced and translated."""

from dataclasses import replace
from typing import Any

from onnxproof.exporters.faults import SourceLine
from onnxproof.exporters.recipe import Recipe, Tracing
from onnxproof.workflows.attempt import Attempt

_OPSET_WITH_MORE_TYPES = 21
_MOST_SIZES = 4


def raise_opset(attempt: Attempt) -> Recipe | None:
    """An operator, or a type or attribute of one, came with a later opset."""
    recipe, fault = attempt.recipe, attempt.fault
    if not attempt.free.opset or recipe.variant.name:
        return None
    if fault and fault.opset and fault.opset > recipe.opset:
        note = f"The opset is {fault.opset}, since {fault.operator} needs it."
        return replace(recipe, opset=fault.opset, notes=(*recipe.notes, note))
    is_invalid = attempt.checked and attempt.checked.check.findings[0].kind == "invalid_graph"
    if (
        is_invalid
        and attempt.can_retrace
        and recipe.tracing.tracer == "export"
        and recipe.opset < _OPSET_WITH_MORE_TYPES
    ):
        note = f"The opset is {_OPSET_WITH_MORE_TYPES}, since the graph of opset {recipe.opset} was invalid."
        return replace(recipe, opset=_OPSET_WITH_MORE_TYPES, notes=(*recipe.notes, note))
    return None


def trace_both_branches(attempt: Attempt) -> Recipe | None:
    """The code branches on a tensor's values."""
    fault, tracing = attempt.fault, attempt.recipe.tracing
    if (
        not (fault and fault.kind == "branch" and _can_branch(attempt))
        or tracing.branches
        or tracing.tracer != "export"
    ):
        return None
    return _retraced(attempt.recipe, None, branches=True)


def keep_numbers_traced(attempt: Attempt) -> Recipe | None:
    """Python's `len`, `int` or `float` made a constant of a size, or needed a value."""
    fault, files = attempt.fault, attempt.recipe.tracing.free_numbers
    lines = [pin.line for pin in attempt.pins.values() if pin.kind == "number"]
    lines += [fault.line] if fault and fault.line and fault.kind == "value" and not fault.operator else []
    line = next((each for each in lines if each.file not in files), None)
    if not (line and attempt.can_retrace):
        return None
    note = f"While tracing, len, int and float were replaced, since they made a constant at {line}."
    return _retraced(attempt.recipe, note, free_numbers=(*files, line.file))


def trace_at_other_sizes(attempt: Attempt) -> Recipe | None:
    """The usual size may be a special one, such as a multiple that needs no padding, or one side of a branch."""
    recipe, tried = attempt.recipe, attempt.recipe.tracing.sizes
    is_first = tried == Tracing().sizes
    if not _can_branch(attempt) or len(tried) == _MOST_SIZES or any(x.kind != "branch" for x in attempt.pins.values()):
        return None
    if is_first and not attempt.depends_on_size:
        return None
    usual = recipe.signature.usual_sizes
    frozen = [{axis: recipe.signature.axes[axis].nearest(usual[axis] + 1)} for axis in attempt.axes_at_fault]
    candidates = [each for each in attempt.failed_sizes or frozen if each not in tried and (each or not is_first)]
    if not candidates or (len(tried) > 1 and attempt.failed_share >= attempt.earlier[-1].failed_share):
        return None
    # Small sizes are special themselves, so the nearest of the larger ones comes first.
    sizes = min(candidates, key=lambda each: [(size < usual[x], abs(size - usual[x])) for x, size in each.items()])
    chosen = (sizes,) if is_first else (*tried, sizes)
    said = (", ".join(f"{axis}={size}" for axis, size in each.items()) or "the usual sizes" for each in chosen)
    note = (
        f"The model was traced at {' and at '.join(said)}, since a trace at the usual sizes alone is wrong at others."
    )
    return _retraced(replace(recipe, notes=recipe.notes if is_first else recipe.notes[:-1]), note, sizes=chosen)


def decompose_operator(attempt: Attempt) -> Recipe | None:
    """An operator's translation is wrong or breaks, and PyTorch may be able to write it with simpler ones."""
    if not attempt.can_retrace or attempt.recipe.tracing.tracer != "export":
        return None
    attempt = attempt.at_usual_sizes
    tracing = attempt.recipe.tracing
    if any(pin.kind != "branch" for pin in attempt.pins.values()):
        return None
    fault = attempt.fault or attempt.mistranslated()
    if not (fault and fault.operator and fault.can_be_decomposed) or fault.operator in tracing.decomposed:
        return None
    note = f"{fault.operator} was written with simpler operators, since PyTorch's translation of it is wrong."
    return _retraced(attempt.recipe, note, decomposed=(*tracing.decomposed, fault.operator))


def compile_module(attempt: Attempt) -> Recipe | None:
    """torch.jit.script keeps a module's loops and branches as such."""
    attempts = (*attempt.earlier, attempt)
    if not _can_use_torchscript(attempt) or any(each.recipe.tracing.compiled is not None for each in attempts):
        return None
    if not (line := _control_flow(attempt)):
        return None
    note = f"torch.jit.script compiled {line.module or 'the model'}, so that the graph keeps the code at {line}."
    return _with_torchscript(attempt, note, line.module)


def trace_with_torchscript(attempt: Attempt) -> Recipe | None:
    """It runs on real values, and has translations of its own."""
    tried = [each.recipe.tracing for each in (*attempt.earlier, attempt)]
    if any(each.tracer == "torchscript" and each.compiled is None for each in tried):
        return None
    first = next(each for each in reversed((*attempt.earlier, attempt)) if each.recipe.tracing.tracer == "export")
    is_unrolled = any(pin.kind == "loop" for pin in first.pins.values())  # by any tracer
    if is_unrolled or not _can_use_torchscript(attempt):
        return None
    return _with_torchscript(
        attempt, f"The tracer is TorchScript's, since torch.export's failed: {first.failure}", None
    )


def keep_to_one_path(attempt: Attempt) -> Recipe | None:
    """The user asked for TorchScript's tracer, which by itself keeps only what the example did. The report says so."""
    tracing = attempt.recipe.tracing
    is_asked = attempt.asked.tracing.tracer == "torchscript" and not attempt.free.tracer
    if not (is_asked and attempt.error and tracing.branches) or attempt.error.fault.kind in ("operator", "opset"):
        return None
    note = f"Only the example's way through the code was traced, since: {attempt.failure}"
    return _retraced(attempt.asked, note, branches=False)


def _control_flow(attempt: Attempt) -> SourceLine | None:
    """A loop, or a branch that tracing both sides did not help with."""
    fault = attempt.fault
    if fault and (fault.kind == "loop" or (fault.kind in ("branch", "value") and attempt.recipe.tracing.branches)):
        return fault.line
    return next((pin.line for pin in attempt.pins.values() if pin.kind == "loop"), None)


def _can_branch(attempt: Attempt) -> bool:
    recipe = attempt.recipe
    return attempt.can_retrace and any(map(recipe.can_branch_in, recipe.parts))


def _can_use_torchscript(attempt: Attempt) -> bool:
    is_allowed = attempt.free.tracer or attempt.asked.tracing.tracer == "torchscript"
    return is_allowed and attempt.can_retrace and not attempt.recipe.signature.decoding


def _with_torchscript(attempt: Attempt, note: str, compiled: str | None) -> Recipe:
    recipe = attempt.recipe
    is_narrowed = recipe.signature != attempt.asked.signature  # which its first note explains
    start = replace(attempt.asked, signature=recipe.signature, notes=recipe.notes[:1] if is_narrowed else ())
    return _retraced(start, note, tracer="torchscript", branches=True, compiled=compiled)


def _retraced(recipe: Recipe, note: str | None, **changes: Any) -> Recipe:
    notes = (*recipe.notes, note) if note else recipe.notes
    return replace(recipe, tracing=replace(recipe.tracing, **changes), full_trace=True, graph_cache=False, notes=notes)
