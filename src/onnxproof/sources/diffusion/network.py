"""What the networks of a pipeline have in common."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature
from onnxproof.detection.pipelines import PipelinePart
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.cost import call_work
from onnxproof.sources.pytorch.original import TorchOriginal

LATENT_REACH = 4.0  # latents are about normal


@dataclass(frozen=True)
class Setting:
    """A network's place in its pipeline. `configs` are those of all components, by name."""

    network: PipelinePart
    source: str
    task: str | None
    shapes: Mapping[str, int]
    configs: Mapping[str, Mapping[str, Any]]

    @property
    def latent_scale(self) -> int:
        """Pixels to a latent, along one side."""
        return 1 << (len(self.configs.get("vae", {}).get("block_out_channels", [0])) - 1)

    @property
    def prompt_length(self) -> int:
        longest = self.configs.get("text_encoder", {}).get("max_position_embeddings")
        asked = ({} if self.is_flux else self.shapes).get("sequence_length", longest or 77)  # there it is T5's
        # A UNet may be given several prompts joined. A transformer's input is CLIP's and T5's.
        return min(asked, longest or asked) if "transformer" in self.configs else asked

    @property
    def is_flux(self) -> bool:
        return "num_single_layers" in self.configs.get("transformer", {})

    @property
    def t5_length(self) -> int:
        """The pipelines' own defaults. In Stable Diffusion 3, --sequence_length is CLIP's."""
        return self.shapes.get("sequence_length", 512) if self.is_flux else 256

    def image_size(self) -> dict[str, int]:
        """In pixels: the user's, or what the pipeline makes by default."""
        denoiser = self.configs.get("unet") or self.configs.get("transformer") or {}
        made_for = denoiser.get("sample_size") or (128 if self.is_flux else 64)
        pair = made_for if isinstance(made_for, list | tuple) else (made_for, made_for)
        sides = zip(("height", "width"), pair, strict=True)
        return {name: self.shapes.get(name, latents * self.latent_scale) for name, latents in sides}

    def batch(self) -> dict[str, Axis]:
        return {"batch_size": Axis("batch", self.shapes.get("batch_size", 2))}

    def sides(self, prefix: str, side: Axis, wider: int, scale: int) -> dict[str, Axis]:
        """Small and not square. `scale` is the pixels of the image to one of these."""
        axes = {}
        for (name, pixels), size in zip(self.image_size().items(), (side.size, wider), strict=True):
            native = pixels // scale
            if pixels % scale or not side.admits(native):
                raise OnnxproofError(
                    f"The {self.network.name} of {self.source} cannot take an image {name} of {pixels}. Give "
                    f"--{name} as a multiple of {scale * side.multiple}, from {scale * side.minimum}"
                    f"{f' to {scale * side.maximum}' if side.maximum else ''}."
                )
            landmark = Landmark(native, "limit", "sample_size")
            axes[prefix + name] = replace(side, size=side.nearest(size), native=native, landmarks=(landmark,))
        return axes


class NetworkOriginal(TorchOriginal):
    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model)
        self.model, self.setting = model, setting

    @abstractmethod
    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        """The inputs, in Optimum's order, and their axes."""

    def inspect(self) -> Description:
        network = self.setting.network
        inputs, axes = self.interface()
        signature = Signature(self.setting.task, tuple(inputs), (), axes)
        names = ", ".join(spec.name for spec in inputs)
        problem = f"The {network.name} of {self.setting.source} does not run on the usual inputs ({names})"
        advice = "Export that network by itself, as a PyTorch module with samples."
        with explained(problem, advice), FlopCounterMode(display=False) as counter:
            results = self.try_inputs(build_case(signature, Probe("trial"), seed=0).inputs)
        outputs, work = tuple(map(Output, results)), counter.get_total_flops()
        signature = replace(signature, outputs=outputs, work=work, call_work=call_work(self.module))
        reference = f"{network.class_name} of {network.library} {version(network.library)}, in float32"
        # Latents are noise, or close to it.
        return Description(signature, reference, takes_noise=all(spec.role == "values" for spec in inputs))
