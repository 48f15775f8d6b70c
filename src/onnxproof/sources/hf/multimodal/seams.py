"""Where a multimodal model joins its parts: the features that it makes, and what its language model is given."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from onnxproof.core.tasks import MediaKind
from onnxproof.sources.hf.inputs import forward_parameters
from onnxproof.sources.pytorch.original import Tensors
from onnxproof.sources.pytorch.private_api import replaced


class _StopError(Exception):
    """Ends a run at a call, with that call's arguments."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arguments, self.keywords = arguments, keywords


def joint_of(model: Any) -> Any:
    """The module that holds the language model, and merges the features into its input."""
    language_model = model.get_decoder()
    return next((each for each in model.modules() if any(x is language_model for x in each.children())), model)


def token_types_name(model: Any) -> str | None:
    return next((name for name in ("mm_token_type_ids", "token_type_ids") if name in forward_parameters(model)), None)


def taken_by(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in inspect.signature(function).parameters}


def features_of(model: Any, kind: MediaKind, placeholder: int, inputs: Tensors) -> list[Tensor]:
    """The rows [tokens, width] that replace the placeholders, and then any that the first layers add to theirs."""
    joint = joint_of(model)
    with _unchecked():
        if kind == "image" and hasattr(joint, "get_image_features"):
            result = joint.get_image_features(**inputs, return_dict=True)
            return [_rows(each) for each in (result.pooler_output, *result.get("deepstack_features", ()))]
        # What an audio encoder gives may still hold padding, which only `forward` drops.
        given = {"input_ids": torch.full((1, 2), placeholder), **inputs}
        return [_rows(_call_of(torch.Tensor, "masked_scatter", lambda: joint.forward(**given)).arguments[2])]


def language_inputs(model: Any, tokens: Tensor) -> dict[str, Any]:
    """What the language model gets for a text."""
    joint = joint_of(model)
    return _call_of(type(model.get_decoder()), "__call__", lambda: joint.forward(input_ids=tokens)).keywords


def _rows(features: Any) -> Tensor:
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in pieces])


def _call_of(owner: type, method: str, run: Callable[[], object]) -> _StopError:
    """The first call of a method during `run`, which goes no further. A tracer allows that only outside any module."""

    def stop(*arguments: Any, **keywords: Any) -> None:
        raise _StopError(arguments, keywords)

    try:
        with replaced(owner, method, stop):
            run()
    except _StopError as call:
        return call
    raise RuntimeError("the model does not put features in the place of tokens")


@contextmanager
def _unchecked() -> Iterator[None]:
    """Without transformers' test that there are as many placeholders as features."""
    with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
        yield
