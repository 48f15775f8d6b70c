"""Loads a checkpoint as sentence-transformers itself does, in float32 and without asking the Hub."""

from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.json_files import read_json, read_json_object
from onnxproof.core.options import LoadOptions
from onnxproof.sources.hf.original import Loaded
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.sentence.original import CrossEncoderOriginal, EmbedderOriginal, StagedOriginal

_CLASSES = {"feature-extraction": "SentenceTransformer", "text-classification": "CrossEncoder"}
_BARE_NETWORK = "For its network alone, without the later stages, give --library-name transformers."


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> StagedOriginal:
    model = load_model(checkpoint, folder, options.hub.trust_remote_code).requires_grad_(False)
    _require_text_network(model, checkpoint)
    return _original(model, checkpoint, options, _missing_weights(model, checkpoint, folder))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> StagedOriginal:
    wanted = _class_name(checkpoint)
    if not isinstance(model, getattr(sentence_transformers, wanted)):
        raise OnnxproofError(
            f"{checkpoint.source} is not a {wanted}, which {checkpoint.task} needs. "
            "Give a SentenceTransformer or a CrossEncoder without task=, or its transformers model."
        )
    _require_text_network(model, checkpoint)
    return _original(private_copy(model), checkpoint, options, frozenset())


def load_model(checkpoint: Checkpoint, folder: Path, trust_remote_code: bool, **model_kwargs: Any) -> Any:
    """`model_kwargs` go to the network's `from_pretrained`."""
    settings = folder / "config_sentence_transformers.json"
    saved_as = read_json_object(settings).get("model_type") if settings.exists() else None
    if saved_as not in (None, *_CLASSES.values()):  # the library would convert it to a model that it never was
        raise OnnxproofError(
            f"{checkpoint.source} is a {saved_as}, and onnxproof handles SentenceTransformer and CrossEncoder. "
            + _BARE_NETWORK
        )
    model_class = getattr(sentence_transformers, _class_name(checkpoint))
    advice = (
        "Check that its tokenizer and every folder in modules.json are there, "
        "and that the configs match the weights; --verbose shows the whole error."
    )
    with explained(
        f"sentence-transformers {sentence_transformers.__version__} cannot load {checkpoint.source}", advice
    ):
        return model_class(
            str(folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=trust_remote_code,
            model_kwargs={"dtype": torch.float32} | _choice_of_weights(checkpoint) | model_kwargs,
        ).eval()


def _choice_of_weights(checkpoint: Checkpoint) -> dict[str, object]:
    """Arguments that load the detected weights. transformers would prefer safetensors to a file that the user named."""
    is_pickle = any(name.endswith(".bin") for name in (checkpoint.base or checkpoint).weights[:1])
    return {"variant": checkpoint.variant, "weights_only": True} | ({"use_safetensors": False} if is_pickle else {})


def _class_name(checkpoint: Checkpoint) -> str:
    if checkpoint.task not in _CLASSES:
        raise OnnxproofError(
            f"{checkpoint.source} is a sentence-transformers model, whose tasks are {' and '.join(_CLASSES)}, "
            f"not {checkpoint.task}. Give one of those with --task. {_BARE_NETWORK}"
        )
    return _CLASSES[checkpoint.task]


def _require_text_network(model: Any, checkpoint: Checkpoint) -> None:
    first = model[0]
    network = getattr(first, "auto_model", None)
    reads_text = isinstance(network, transformers.PreTrainedModel) and network.main_input_name == "input_ids"
    if not reads_text or hasattr(network, "get_image_features"):
        raise OnnxproofError(
            f"{checkpoint.source} begins with a {type(network or first).__name__}, and onnxproof handles "
            "sentence-transformers models that begin with one transformers network for text. "
            "If it holds a transformers model, give that one's folder with --library-name transformers."
        )


def _missing_weights(model: Any, checkpoint: Checkpoint, folder: Path) -> frozenset[str]:
    """The weights that the checkpoint lacks, which takes a second load, since the library drops that list."""
    network = model[0].auto_model
    stage = next((each["path"] for each in _stages(folder)), "")
    _, outcome = type(network).from_pretrained(
        folder / stage,
        config=type(network.config).from_dict(network.config.to_dict() | {"dtype": None}),
        dtype="auto",
        output_loading_info=True,
        **_choice_of_weights(checkpoint),
    )
    prefix = next(name for name, module in model.named_modules() if module is network)
    return frozenset(f"{prefix}.{name}" for name in outcome["missing_keys"])


def _stages(folder: Path) -> Any:
    return read_json(folder / "modules.json") if (folder / "modules.json").exists() else []


def _original(model: Any, checkpoint: Checkpoint, options: LoadOptions, missing: frozenset[str]) -> StagedOriginal:
    processors = Processors(None, options.hub.trust_remote_code)
    processors.tokenizer = model.tokenizer
    kind = CrossEncoderOriginal if checkpoint.task == "text-classification" else EmbedderOriginal
    return kind(Loaded(model, checkpoint, options, processors, missing))
