"""What to tell the user when no remedy is left."""

from collections.abc import Sequence
from dataclasses import replace

from onnxproof.core.options import SHAPES
from onnxproof.exporters.recipe import Recipe, Tracing
from onnxproof.verifier.checked import Checked
from onnxproof.workflows.attempt import Attempt


def with_fixed_sizes(attempt: Attempt, users_code: bool) -> Recipe | None:
    """The recipe that gives up the axes at fault. It is only ever tried, to know whether it is worth advising."""
    recipe, signature, fault = attempt.recipe, attempt.recipe.signature, attempt.fault
    decoding = signature.decoding
    if not (attempt.can_retrace and signature.dynamic_axes) or signature.media:
        return None
    if decoding and (decoding.asked_cached or not decoding.has_encoder):
        return None
    if not (fault.kind in ("other", "value") if fault else attempt.axes_at_fault):
        return None
    axes = (attempt.axes_at_fault if users_code else []) or list(signature.dynamic_axes)
    signature = signature.with_fixed({axis: signature.native_sizes[axis] for axis in axes})
    signature = replace(signature, decoding=decoding and replace(decoding, cached=False))
    return replace(recipe, signature=signature, tracing=replace(recipe.tracing, sizes=Tracing().sizes))


def on_cause(attempt: Attempt) -> str:
    """The operator whose translation is wrong, or else where the code ties the graph to a size."""
    attempt = attempt.at_usual_sizes
    may_be_operator = attempt.can_retrace and all(pin.kind == "branch" for pin in attempt.pins.values())
    if may_be_operator and (fault := attempt.mistranslated()):
        where = f", called at {fault.line}," if fault.line else ""
        return f"PyTorch's translation of {fault.operator}{where} gives other values. Write it with other operators."
    return " ".join(f"The model {pin.said_of(axis)}." for axis, pin in attempt.pins.items())


def on_fixing(attempt: Attempt, passing: Recipe, users_code: bool, command: str | None) -> str:
    """How to export at the fixed sizes of a recipe that passed."""
    free = attempt.recipe.signature.dynamic_axes
    sizes = {name: axis.size for name, axis in passing.signature.axes.items() if name in free and not axis.dynamic}
    fixed = " and ".join(f"{name} at {size}" for name, size in sizes.items())
    flags = "".join(f" --{name} {size}" for name, size in sizes.items() if name in SHAPES and not users_code)
    run = (
        f"run: {command} --no-dynamic-axes{flags}"
        if command
        else "give dynamic_axes=False, which is --no-dynamic-axes."
    )
    own = f"leave {' and '.join(sizes)} out of the dynamic axes, or " if users_code else ""
    return f"It passes with {fixed}. To export that, {own}{run}"


def on_remedies(tried: Sequence[str]) -> str:
    return f"Remedies that were tried: {', '.join(map(in_words, dict.fromkeys(tried)))}." if tried else ""


def in_words(remedy: str) -> str:
    return remedy.replace("_", " ").replace("torchscript", "TorchScript")


def advised(checked: Checked, advice: str) -> Checked:
    """With the advice after its first finding, which is its reason too."""
    if not advice:
        return checked
    first, *others = checked.check.findings
    message = f"{first.message.rstrip('.')}. {advice}"
    return checked.updated(reason=message, findings=(first.model_copy(update={"message": message}), *others))
