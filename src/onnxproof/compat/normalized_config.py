"""One set of names for the sizes that each architecture's config spells in its own way."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self


class NormalizedConfig:
    """Reads a model's config. An upper-case attribute names the field, or dotted path, behind its lower-case twin.

    Other names are read as they are. A field that is missing or None raises AttributeError.
    """

    VOCAB_SIZE = "vocab_size"
    HIDDEN_SIZE = "hidden_size"
    NUM_LAYERS = "num_hidden_layers"
    NUM_ATTENTION_HEADS = "num_attention_heads"
    EOS_TOKEN_ID = "eos_token_id"
    IMAGE_SIZE = "image_size"
    NUM_CHANNELS = "num_channels"

    def __init__(self, config: Any, allow_new: bool = False, **fields: str) -> None:
        self.config = config
        for name, path in fields.items():
            if not allow_new and not hasattr(type(self), name.upper()):
                raise AttributeError(f"{type(self).__name__} has no attribute {name}. Give allow_new=True to add it.")
            setattr(self, name.upper(), path)

    @classmethod
    def with_args(cls, allow_new: bool = False, **fields: str) -> Callable[[Any], Self]:
        """This class with some fields renamed, for use as `NORMALIZED_CONFIG_CLASS`."""
        return partial(cls, allow_new=allow_new, **fields)

    def has_attribute(self, name: str) -> bool:
        return hasattr(self, name)

    def __getattr__(self, name: str) -> Any:
        # copy and pickle ask for special names before `config` exists.
        if name.startswith("__") or name == "config":
            raise AttributeError(name)
        path = vars(self).get(name.upper()) or getattr(type(self), name.upper(), None) or name
        value = self.config
        for field in path.split("."):
            value = value.get(field) if isinstance(value, Mapping) else getattr(value, field, None)
        if value is None:
            raise AttributeError(f"The model's config has no {path}.")
        return value


def first_setting(config: NormalizedConfig, *names: str, part: str = "encoder") -> Any:
    """The first of these fields that the config has, itself or in the sub-config `part`. None if it has none."""
    paths = (path for name in names for path in (name, f"{part}.{name}", f"encoder.{name}"))
    return next((getattr(config, path) for path in paths if hasattr(config, path)), None)
