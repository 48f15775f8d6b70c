"""What a PEFT adapter's config says: whether it can be merged, and into which model."""

from dataclasses import replace
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object
from onnxproof.detection.architectures import task_of_class
from onnxproof.detection.detect import detect_checkpoint
from onnxproof.detection.listing import Listing

ADAPTER_CONFIG = "adapter_config.json"
# Besides the kinds that add virtual tokens.
_UNMERGEABLE = ("ADAPTION_PROMPT", "POLY", "XLORA")


def require_mergeable(source: str, config: dict[str, object]) -> None:
    kind = str(config.get("peft_type")).removeprefix("PeftType.")
    if config.get("alora_invocation_tokens"):
        kind = "activated LoRA"
    elif kind not in _UNMERGEABLE and "num_virtual_tokens" not in config:
        return
    raise OnnxproofError(
        f"{source} is a PEFT adapter of the kind {kind}, which cannot be merged into its base's weights. "
        "Export the base alone, or train a LoRA adapter."
    )


def detect_base(listing: Listing, folder: Path, hub: HubOptions) -> Checkpoint:
    """The model that the adapter in `folder` was trained on."""
    if ADAPTER_CONFIG not in listing.files:
        raise OnnxproofError(f"{listing.name} has an adapter's weights but no {ADAPTER_CONFIG}. Copy that file there.")
    config = listing.config(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder or Hub name."
    if not isinstance(name, str) or not name:
        raise OnnxproofError(f"{listing.name} is a PEFT adapter that names no base. {remedy}")
    # A relative path is from where the training ran, which is often the adapter's parent.
    near = (path for start in (Path(), folder, folder.parent) if (path := start / name / "config.json").is_file())
    found = next(near, None)
    try:
        base = detect_checkpoint(
            found.parent if found else name, base_options(hub, config.get("revision")), library="transformers"
        )
    except OnnxproofError as error:
        raise OnnxproofError(
            f"{listing.name} is a PEFT adapter for {name}, which cannot be used: {error} {remedy}"
        ) from error
    if base.is_adapter or base.framework != "pt":
        raise OnnxproofError(f"{listing.name} is a PEFT adapter for {name}, which is no whole PyTorch model. {remedy}")
    return base


def base_options(hub: HubOptions, revision: str | None = None) -> HubOptions:
    """The Hub options for an adapter's base. The user's revision and subfolder are the adapter's."""
    return replace(hub, revision=revision, subfolder="")


def task_without_type(listing: Listing, base: Checkpoint) -> str | None:
    """The task of an adapter with no task type, from the class that it was trained on."""
    assert base.folder
    trained_on = (listing.config(ADAPTER_CONFIG).get("auto_mapping") or {}).get("base_model_class", "")
    return task_of_class(trained_on, read_json_object(base.folder / "config.json")) or base.task
