"""The networks of a diffusion pipeline and its task, from the index that names its components."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from onnxproof.core.errors import OnnxproofError

INDEX_FILE = "model_index.json"
SAFETY_CHECKER = "safety_checker"

Kind = Literal["unet", "transformer", "text_encoder", "vae_encoder", "vae_decoder"]
# Denoisers come first: they are the likeliest to be refused, which should not wait for the others' export.
_KINDS: dict[str, tuple[Kind, ...]] = {
    "UNet2DConditionModel": ("unet",),
    "UNet2DModel": ("unet",),
    "SD3Transformer2DModel": ("transformer",),
    "FluxTransformer2DModel": ("transformer",),
    "CLIPTextModel": ("text_encoder",),
    "CLIPTextModelWithProjection": ("text_encoder",),
    "T5EncoderModel": ("text_encoder",),
    "AutoencoderKL": ("vae_encoder", "vae_decoder"),
}
_WITHOUT_WEIGHTS = re.compile(r".*(Scheduler\w*|Tokenizer\w*|Processor\w*|FeatureExtractor|Watermarker)")


@dataclass(frozen=True)
class PipelinePart:
    """One graph of the export. `name` is its folder there, and `component` the pipeline's name for its model."""

    name: str
    kind: Kind
    component: str
    library: str
    class_name: str
    gives_hidden_states: bool = False


def components(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component that is present."""
    pairs = {name: entry for name, entry in index.items() if isinstance(entry, list | tuple) and len(entry) == 2}
    return {name: (str(entry[0]), str(entry[1])) for name, entry in pairs.items() if all(entry) and name[:1] != "_"}


def parts_of(index: Mapping[str, Any], source: str) -> list[PipelinePart]:
    """Refuses a pipeline that could be exported only in part."""
    present = components(index)
    networks = []
    for component, (library, class_name) in present.items():
        if component == SAFETY_CHECKER or _WITHOUT_WEIGHTS.fullmatch(class_name):
            continue
        # Beside a UNet, as in DeepFloyd IF, T5 is given a mask, which its graph does not take.
        known = class_name in _KINDS and (class_name != "T5EncoderModel" or "unet" not in present)
        if not known or library not in ("diffusers", "transformers") or not component.isidentifier():
            raise OnnxproofError(
                f"{source} has a {component} of the class {class_name}, and onnxproof handles pipelines of "
                f"{', '.join(_KINDS)} (T5 only beside a transformer). "
                "Export that network by itself, as a PyTorch module with samples."
            )
        for kind in _KINDS[class_name]:
            name = component + kind.removeprefix("vae") if kind.startswith("vae") else component
            # Pipelines with two CLIP encoders read their last layer but one.
            reads_inside = class_name.startswith("CLIP") and "CLIP" in present.get("text_encoder_2", ("", ""))[1]
            networks.append(PipelinePart(name, kind, component, library, class_name, reads_inside))
    if not networks:
        raise OnnxproofError(
            f"{source} is not a whole pipeline: it has no {INDEX_FILE} that names networks. Give the pipeline's "
            "folder, or export one network as a PyTorch module with samples."
        )
    return sorted(networks, key=lambda network: (network.kind not in ("unet", "transformer"), network.name))


def pipeline_task(class_name: str, index: Mapping[str, Any]) -> str | None:
    if "inpaint" in class_name.lower():
        return "inpainting"
    if "Img2Img" in class_name or "Pix2Pix" in class_name:
        return "image-to-image"
    present = components(index)
    if "Video" in class_name or "Audio" in class_name:
        return None
    if any(name.startswith("text_encoder") for name in present):
        return "text-to-image"
    return "unconditional-image-generation" if present.get("unet") == ("diffusers", "UNet2DModel") else None
