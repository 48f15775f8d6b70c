"""A timm model: images in, and logits or features out. It loads from its folder, with every weight accounted for."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.data
import torch
from PIL import Image

from onnxproof.cases.input_search import last_accepted, trial_sides
from onnxproof.core.case import Arrays, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained, first_line
from onnxproof.core.options import LoadOptions
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature
from onnxproof.core.text import some_of
from onnxproof.sources.original import Description, random_weights_error
from onnxproof.sources.pytorch.arithmetic import call_work, counted_work
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, private_copy

_PIXELS = "pixel_values"
_USUAL_BATCH, _LARGEST_USUAL_SIDE, _LEAST_SIDE = 2, 224, 32
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_TASKS = ("image-classification", "feature-extraction")


class TimmOriginal(TorchOriginal):
    def __init__(self, model: Any, checkpoint: Checkpoint, options: LoadOptions) -> None:
        super().__init__(model)
        self._model, self._checkpoint, self._shapes = model, checkpoint, options.shapes
        self._data = timm.data.resolve_model_data_config(model)
        # A model that was made with other arguments than its weights were still carries their settings.
        first = next((module for module in model.modules() if isinstance(module, torch.nn.Conv2d)), None)
        self._channels = getattr(model, "in_chans", None) or (first.in_channels if first else 3)
        patches = getattr(model, "patch_embed", None)
        self._native = tuple(getattr(patches, "img_size", None) or self._data["input_size"][1:])
        self._made_for = self._shapes.get("height", self._native[0]), self._shapes.get("width", self._native[1])
        self._patch = int(np.max(getattr(patches, "patch_size", 1)))

    def forward(self, inputs: Tensors) -> Tensors:
        if self._checkpoint.task == "image-classification":
            return {"logits": self._model(inputs[_PIXELS])}
        features = self._model.forward_features(inputs[_PIXELS])
        return {"last_hidden_state": features, "pooler_output": self._model.forward_head(features, pre_logits=True)}

    def inspect(self) -> Description:
        refusal = None
        for height, width in self._sides():
            try:
                with counted_work(self.module) as work:
                    results = self._try(height.size, width.size)
            except (RuntimeError, ValueError, AssertionError, IndexError, AttributeError) as error:
                refusal = error
                continue
            if not all(isinstance(value, torch.Tensor) for value in results.values()):
                raise OnnxproofError(
                    f"{self._checkpoint.source} gives several tensors for {self._checkpoint.task}, where one is "
                    "expected. Create it without features_only."
                )
            signature = self._signature(height, width, list(results), sum(work.values()))
            return Description(signature, f"{type(self._model).__name__} of timm {timm.__version__}, in float32")
        raise OnnxproofError(
            f"{self._checkpoint.source} takes no image of {' x '.join(map(str, self._made_for))}: "
            f"{first_line(refusal or ValueError())} Check input_size in its config.json, and --height and --width."
        ) from refusal

    def _sides(self) -> Iterator[tuple[Axis, Axis]]:
        """Free sizes, at ever coarser steps; then the one size that the model was made for."""
        base = min(_LARGEST_USUAL_SIDE, *self._native)
        landmarks = tuple(Landmark(size, "limit", "input_size") for size in set(self._native))
        tall, wide = self._made_for
        for step in sorted({1, self._patch, 32, 64}):
            side = Axis("side", base, multiple=step, landmarks=landmarks)
            height, width = trial_sides(side, self._patch, self._shapes)
            if side.admits(height) and side.admits(width):
                yield replace(side, size=height, native=tall), replace(side, size=width, native=wide)
        yield Axis("side", tall, dynamic=False), Axis("side", wide, dynamic=False)

    def _signature(self, height: Axis, width: Axis, outputs: list[str], work_of_a_row: int) -> Signature:
        if height.dynamic:
            least = self._least_side(height, min(height.size, width.size))
            height, width = replace(height, minimum=least), replace(width, minimum=least)
        batch = Axis("batch", self._shapes.get("batch_size", _USUAL_BATCH))
        ends = (np.array([[0.0], [1.0]]) - np.array(self._data["mean"])) / np.array(self._data["std"])
        shape = ("batch_size", self._channels, "height", "width")
        pixels = Input(_PIXELS, "float32", "pixels", shape, float(ends.min()), float(ends.max()))
        results = tuple(Output(name, suffices=len(outputs) > 1) for name in outputs)
        axes, work = {"batch_size": batch, "height": height, "width": width}, max(work_of_a_row, 1) * batch.size
        return Signature(self._checkpoint.task, (pixels,), results, axes, work=work, call_work=call_work(self.module))

    def _least_side(self, side: Axis, usual: int) -> int:
        """The smallest side that runs. Convolutions without padding, as in Inception, need more than the rest."""
        sizes = range(min(_LEAST_SIDE, min(self._native) // 2), usual, _LEAST_SIDE // 2)

        def next_larger(accepted: int, refused: int) -> int:
            return next((size for size in map(side.nearest, sizes) if refused < size < accepted), accepted)

        return last_accepted(self._accepts, usual, 0, next_larger)

    def _accepts(self, side: int) -> bool:
        try:
            self._try(side, side)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            return False
        return True

    def _try(self, height: int, width: int) -> Tensors:
        return self.try_inputs({_PIXELS: np.zeros((1, self._channels, height, width), np.float32)})

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        mode = _IMAGE_MODES.get(self._channels)
        if not batch.images or mode is None:
            return None
        statistics = {name: np.resize(self._data[name], self._channels).tolist() for name in ("mean", "std")}
        settings = self._data | statistics | {"input_size": (self._channels, *self._native)}
        transform = timm.data.create_transform(**settings)
        return {_PIXELS: np.stack([transform(Image.fromarray(each).convert(mode)).numpy() for each in batch.images])}

    def complete_side_files(self, folder: Path) -> None:
        if self._checkpoint.folder is None and "architecture" in getattr(self._model, "pretrained_cfg", {}):
            timm.models._hub.save_config_for_hf(self._model, folder / "config.json")


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> TimmOriginal:
    return TimmOriginal(load_model(checkpoint, folder).requires_grad_(False), checkpoint, options)


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> TimmOriginal:
    _require_own_task(checkpoint)
    return TimmOriginal(private_copy(model), checkpoint, options)


def load_model(checkpoint: Checkpoint, folder: Path, **model_kwargs: Any) -> Any:
    """`model_kwargs` go to `timm.create_model`."""
    _require_own_task(checkpoint)
    advice = (
        f"Check the architecture in its config.json, and that {checkpoint.weights[0]} holds only tensors; "
        "--verbose shows the whole error."
    )
    with explained(f"timm {timm.__version__} cannot load {checkpoint.source}", advice):
        model = timm.create_model(f"local-dir:{folder}", pretrained=False, **model_kwargs)
        weights: Tensors = {}
        for file in checkpoint.weights:
            weights.update(timm.models.load_state_dict(str(folder / file), weights_only=True))
    own = model.state_dict()
    fitting = {name: tensor for name, tensor in weights.items() if name in own and tensor.shape == own[name].shape}
    missing, unused = model.load_state_dict(fitting, strict=False).missing_keys, weights.keys() - own.keys()
    if (missing or unused) and (converted := _from_older_format(model, folder, weights, model_kwargs)):
        return converted.eval()
    if missing:
        raise random_weights_error(checkpoint.source, checkpoint.task, missing)
    if unused:
        raise OnnxproofError(
            f"{checkpoint.source} has weights that its architecture lacks: {some_of(sorted(unused), 6)}. "
            "Correct the architecture or model_args in its config.json."
        )
    return model.eval()


def _from_older_format(blank: Any, folder: Path, weights: dict[str, torch.Tensor], model_kwargs: dict[str, Any]) -> Any:
    """timm converts the weights of older checkpoints as it loads them. None if they still do not fit."""
    settings = blank.pretrained_cfg
    # Where the classes or channels differ from the checkpoint's, timm makes up the weights and stops checking.
    if settings.get("num_classes") != blank.num_classes or "in_chans" in model_kwargs or settings["input_size"][0] != 3:
        return None
    overlay = {"source": "", "file": None, "state_dict": weights, "custom_load": False}
    with suppress(RuntimeError, LookupError, ValueError):
        first, second = (
            timm.create_model(f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=overlay, **model_kwargs)
            for _ in range(2)
        )
        # Some architectures load without checking. What is left random differs between two loads.
        if all(map(torch.equal, first.parameters(), second.parameters())):
            return first
    return None


def _require_own_task(checkpoint: Checkpoint) -> None:
    if checkpoint.task not in _TASKS:
        raise OnnxproofError(
            f"{checkpoint.source} is a timm model, which has no {checkpoint.task}. Give --task {' or '.join(_TASKS)}."
        )
