"""The patches, and how they are put on a model. A new one is a function and a row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from onnxproof.exporters.torch.patches import experts, image_grids, layers, recurrent, windows
from onnxproof.sources.pytorch.memory import restored_afterwards
from onnxproof.sources.pytorch.private_api import replaced


@dataclass(frozen=True)
class Patch:
    """For each module that it `fits`, `replacement` stands in for the `attribute` of that module's `owners`.

    An owner that is a PyTorch module is passed to `replacement` first, as to a method.
    """

    why: str
    fits: Callable[[torch.nn.Module], bool]
    replacement: Callable[..., Any]
    attribute: str = "forward"
    owners: Callable[[torch.nn.Module], Iterable[object]] = lambda module: [module]


def _named(name: str) -> Callable[[torch.nn.Module], bool]:
    return lambda module: type(module).__name__ == name


def _recurrence(function: str, replacement: Callable[..., Any]) -> Patch:
    return Patch(
        "It loops or branches on the number of tokens in Python, which a trace would fix.",
        lambda module: hasattr(recurrent.file_of(module), function),
        replacement,
        function,
        lambda module: [recurrent.file_of(module)],
    )


_LOOPS_OVER_EXPERTS = "It loops over the experts that were chosen, which no trace can follow."
_LOOPS_OVER_IMAGES = "It loops over the images, and takes each one's size from a tensor."
# Of two rows for one attribute, the first wins.
PATCHES = (
    Patch("It branches on the largest position, and stores that.", layers.depends_on_length, layers.stateless_rotary),
    Patch(_LOOPS_OVER_EXPERTS, experts.are_stacked_experts, experts.stacked_experts),
    Patch(_LOOPS_OVER_EXPERTS, _named("SwitchTransformersExperts"), experts.separate_experts),
    Patch(_LOOPS_OVER_EXPERTS, _named("DbrxExperts"), experts.concatenated_experts),
    Patch("It runs every expert on every token.", _named("Llama4TextMoe"), experts.experts_of_weighed_tokens),
    Patch(
        "It casts its layers on every call, to the type that they have. A traced weight cannot be swapped.",
        lambda module: type(module).__name__.endswith("Router") and getattr(module, "dtype", None) is torch.float32,
        lambda layer, dtype: layer,
        "to",
        torch.nn.Module.children,
    ),
    Patch(
        "It shuffles an image's patches, which no answer depends on.",
        _named("ViltEmbeddings"),
        layers.patches_in_order,
        "visual_embed",
    ),
    Patch(
        "It makes its windows from strides, and branches on whether any token is global.",
        _named("LongformerSelfAttention"),
        windows.windows_and_global_tokens,
    ),
    Patch(_LOOPS_OVER_IMAGES, _named("PixtralVisionModel"), image_grids.images_of_one_size),
    *(
        Patch(_LOOPS_OVER_IMAGES, _named(name), image_grids.any_resolution, "get_image_features")
        for name in ("LlavaNextModel", "LlavaOnevisionModel")
    ),
    Patch(_LOOPS_OVER_IMAGES, lambda module: hasattr(module, "merging_layer"), image_grids.merged_patches),
    Patch(
        "Its scan is a Python loop, and starts from zeros when several tokens come on a filled cache.",
        recurrent.scans_selectively,
        recurrent.mixer_on_its_state,
    ),
    _recurrence("causal_conv1d_forward", recurrent.causal_conv),
    _recurrence(recurrent.STATE_SPACE_DUAL, recurrent.state_space_dual),
    _recurrence("torch_chunk_gated_delta_rule", recurrent.delta_rule),
    _recurrence("chunk_kimi_delta_attention", recurrent.delta_rule),
)


@contextmanager
def traceable(root: torch.nn.Module) -> Iterator[None]:
    """The model with every patch that fits. Whatever it stores in itself meanwhile is undone too."""
    chosen: dict[tuple[object, str], Callable[..., Any]] = {}
    for module in root.modules():
        for patch in (patch for patch in PATCHES if patch.fits(module)):
            for owner in patch.owners(module):
                chosen.setdefault((owner, patch.attribute), patch.replacement)
    with restored_afterwards(root), ExitStack() as stack:
        for (owner, attribute), replacement in chosen.items():
            bound = partial(replacement, owner) if isinstance(owner, torch.nn.Module) else replacement
            stack.enter_context(replaced(owner, attribute, bound))
        yield
