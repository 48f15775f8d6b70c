"""Gets a checkpoint's files, and an adapter's base, onto this machine. Refuses unusable ones before slow work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint, HubOptions, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object
from onnxproof.core.text import Progress, silent, some_of
from onnxproof.detection.detect import detect_checkpoint, plain_file
from onnxproof.detection.files import (
    check_side_file,
    check_weights_file,
    required_code,
    side_file_names,
)
from onnxproof.detection.library import no_weights_error, part_folders, sentence_modules
from onnxproof.detection.listing import Listing, is_shard, joined, names_in, standard_name
from onnxproof.detection.pipelines import INDEX_FILE, parts_of
from onnxproof.detection.task import task_of_class, task_on_base
from onnxproof.detection.torch_files import bare_weights_error, content_of

DataFiles = Callable[[Listing, str], Iterable[str]]

ADAPTER_CONFIG = "adapter_config.json"
# Besides the kinds that add virtual tokens.
_UNMERGEABLE = ("ADAPTION_PROMPT", "POLY", "XLORA")


def fetch(
    checkpoint: Checkpoint, hub: HubOptions, progress: Progress, data_files: DataFiles = lambda *_: ()
) -> Checkpoint:
    """The checkpoint with `folder` set and its files checked. A loaded model has no files, and comes back as it is.

    `data_files` reads which other files of the listing an ONNX graph names.
    """
    if checkpoint.commit is None and (checkpoint.folder is None or plain_file(checkpoint.source)):
        return checkpoint
    listing, folder, mark_fetched = _open(checkpoint, hub, progress)
    _gather(checkpoint, listing, hub)
    for graph in checkpoint.weights if checkpoint.framework == "onnx" and checkpoint.location else ():
        for file in data_files(listing, graph):
            listing.path_of(file)
    fetched = replace(checkpoint, folder=folder)
    if checkpoint.is_adapter:
        fetched = _with_base(fetched, listing, folder, hub, progress)
    mark_fetched()
    return fetched


def base_of(adapter: Checkpoint, hub: HubOptions) -> Checkpoint:
    """The model under an adapter, with no weights downloaded."""
    listing, folder, _ = _open(adapter, hub, silent)
    return _detect_base(listing, folder, hub)


def _open(checkpoint: Checkpoint, hub: HubOptions, progress: Progress) -> tuple[Listing, Path, Callable[[], None]]:
    """A listing that downloads each file when it is asked for, its folder, and what to call once all are there."""
    if checkpoint.location is None or checkpoint.commit is None:
        assert checkpoint.folder
        listing = Listing(str(checkpoint.folder), checkpoint.files, checkpoint.folder.joinpath, ())
        return listing, checkpoint.folder, lambda: None
    from onnxproof.detection.hub import Snapshot

    snapshot = Snapshot(checkpoint.location, checkpoint.commit, hub)
    path_of = partial(snapshot.path_of, progress=progress)
    name = f"The cached copy of {checkpoint.source}" if checkpoint.location.offline else checkpoint.source
    listing = Listing(name, checkpoint.files, path_of, (), location=checkpoint.location)
    return listing, snapshot.folder, snapshot.remember_revision


def _gather(checkpoint: Checkpoint, listing: Listing, hub: HubOptions) -> None:
    """Gets and checks the files, cheapest first: the names, then the small files, and only then the weights."""
    _refuse_bare_weights(checkpoint, listing)
    _require_weights(checkpoint, listing)
    _require_config(checkpoint, listing)
    if checkpoint.library == "diffusers":
        _require_networks(checkpoint, listing)
    if checkpoint.framework != "onnx" and not hub.trust_remote_code:
        _refuse_custom_code(listing, checkpoint.library)
    small = [*side_file_names(listing), *_shard_indexes(checkpoint, listing)]
    if hub.trust_remote_code:
        for part in dict.fromkeys(["", *part_folders(listing, checkpoint.library)]):
            small += [joined(part, name) for name in names_in(listing.files, part) if name.endswith(".py")]
    for file in small:
        check_side_file(listing.path_of(file))
    for file in checkpoint.weights:
        check_weights_file(listing.path_of(file))


def _with_base(adapter: Checkpoint, listing: Listing, folder: Path, hub: HubOptions, progress: Progress) -> Checkpoint:
    base = fetch(_detect_base(listing, folder, hub), replace(hub, revision=None, subfolder=""), progress)
    assert base.folder
    if not (task := adapter.task):  # with no task type, the class that it was trained on tells
        trained_on = (listing.config(ADAPTER_CONFIG).get("auto_mapping") or {}).get("base_model_class", "")
        task = task_of_class(trained_on, read_json_object(base.folder / "config.json")) or base.task
    elif not adapter.has_given_task:
        task = task_on_base(task, base.task)
    if task is None:
        raise OnnxproofError(
            f"The adapter {listing.name} has no task_type, nor does its base tell. Give it with --task."
        )
    return replace(adapter, base=base, task=task)


def _refuse_bare_weights(checkpoint: Checkpoint, listing: Listing) -> None:
    """A file that a training script saved. Under a library's own name, it more likely only lacks its config."""
    if checkpoint.framework != "pt" or checkpoint.location or len(checkpoint.weights) != 1:
        return
    name = checkpoint.weights[0]
    is_undescribed = checkpoint.library == "torch" and standard_name(name) is None
    if name in listing.files and (is_undescribed or name.endswith(".ckpt")):
        check_weights_file(path := listing.path_of(name))
        if content_of(path) in ("torchscript", "module"):
            raise OnnxproofError(f"{listing.name} has no config.json. Give the file itself: {path}")
        raise bare_weights_error(path)


def _require_weights(checkpoint: Checkpoint, listing: Listing) -> None:
    if not checkpoint.weights:
        raise no_weights_error(listing, checkpoint.framework)
    if missing := [file for file in checkpoint.weights if file not in listing.files]:
        raise OnnxproofError(
            f"{listing.name} lacks {some_of(missing)}, of the {len(checkpoint.weights)} shards that its index names. "
            "Copy or download the whole checkpoint again."
        )
    first = checkpoint.weights[0]
    expected = "model.safetensors" if first.endswith(".safetensors") else "pytorch_model.bin"
    own_name = len(checkpoint.weights) == 1 and standard_name(first) is None
    if (checkpoint.library, checkpoint.framework) == ("transformers", "pt") and own_name:
        raise OnnxproofError(f"transformers does not load {first} from {listing.name}. Rename it to {expected}.")


def _require_config(checkpoint: Checkpoint, listing: Listing) -> None:
    if checkpoint.library in ("keras", "tensorflow", "onnx"):
        return
    if checkpoint.is_adapter:
        require_mergeable(listing.name, listing.config(ADAPTER_CONFIG))
        return
    describing = {"diffusers": "model_index.json", "sentence_transformers": "modules.json"}.get(checkpoint.library)
    if "config.json" not in listing.files and describing not in listing.files:
        raise OnnxproofError(
            f"{listing.name} has weights but no config.json, so the architecture is unknown. "
            "Copy the model's config.json there, or save the model with save_pretrained(). "
            "For a module of your own, give a function that loads them: file.py:function."
        )


def _require_networks(checkpoint: Checkpoint, listing: Listing) -> None:
    for part in (network.component for network in parts_of(listing.config(INDEX_FILE), listing.name)):
        has_weights = any(file.startswith(f"{part}/") for file in checkpoint.weights)
        if not has_weights or joined(part, "config.json") not in listing.files:
            raise OnnxproofError(
                f"{listing.name} lacks the {'config.json' if has_weights else 'weights'} of {part}, which its "
                f"{INDEX_FILE} names. Copy or download the whole pipeline again."
            )


def _refuse_custom_code(listing: Listing, library: Library) -> None:
    configs = [joined(part, "config.json") for part in part_folders(listing, library)]
    needed = {config: required_code(listing.config(config)) for config in configs}
    if library == "sentence_transformers":
        stages = (str(module["type"]) for module in sentence_modules(listing))
        needed["modules.json"] = next((name for name in stages if not name.startswith("sentence_transformers.")), None)
    for config, code in needed.items():
        if code:
            raise OnnxproofError(
                f"{listing.name} needs its own Python code: {config} names {code}. "
                "Read that code, and if you trust it, run again with --trust-remote-code."
            )


def _shard_indexes(checkpoint: Checkpoint, listing: Listing) -> list[str]:
    indexes = set()
    for folder, _, name in (file.rpartition("/") for file in checkpoint.weights):
        standard = standard_name(name)
        if standard and is_shard(name):
            index = joined(folder, standard.index)
            if not listing.config(index).get("weight_map"):
                raise OnnxproofError(
                    f"{listing.name} has shards such as {name}, but no {index} that lists their tensors. "
                    "Copy or download the whole checkpoint again."
                )
            indexes.add(index)
    return sorted(indexes)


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


def _detect_base(listing: Listing, folder: Path, hub: HubOptions) -> Checkpoint:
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
    own = replace(hub, revision=config.get("revision"), subfolder="")  # the user's are the adapter's
    try:
        base = detect_checkpoint(found.parent if found else name, own, library="transformers")
    except OnnxproofError as error:
        raise OnnxproofError(
            f"{listing.name} is a PEFT adapter for {name}, which cannot be used: {error} {remedy}"
        ) from error
    if base.is_adapter or base.framework != "pt":
        raise OnnxproofError(f"{listing.name} is a PEFT adapter for {name}, which is no whole PyTorch model. {remedy}")
    return base
