"""The classes in which users describe a model's inputs, outputs, tolerances and minimum versions."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar

from packaging.version import Version

from onnxproof.compat.dummy_inputs import (
    DEFAULT_SHAPES,
    Axes,
    DummyInputGenerator,
    NormalizedConfig,
    StandardInputGenerator,
    output_axes,
    usual_inputs,
)
from onnxproof.core.errors import MinimumVersionError, OnnxproofError
from onnxproof.core.tasks import COMMON_TASKS, SYNONYMS, WITH_PAST

DEFAULT_ATOL = 1e-5


class ExporterConfig(ABC):
    """What a model takes and gives, and how closely an export must agree with it. A subclass sets `inputs`.

    `config` is the model's own config. Without `task`, the functions that take this object use the model's task.
    """

    NORMALIZED_CONFIG_CLASS: Callable[[Any], Any] | None = None
    DUMMY_INPUT_GENERATOR_CLASSES: Sequence[Callable[..., DummyInputGenerator]] = ()
    ATOL_FOR_VALIDATION: float | Mapping[str, float] = DEFAULT_ATOL
    ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT: Mapping[str, float] = {}
    MIN_TORCH_VERSION: Version | str = Version("2.11")
    MIN_TRANSFORMERS_VERSION: Version | str = Version("5.0")
    _TASK_TO_COMMON_OUTPUTS: ClassVar[dict[str, list[str]]] = {
        name: list(task.outputs) for name, task in COMMON_TASKS.items()
    }

    def __init__(
        self, config: Any = None, task: str | None = None, int_dtype: str = "int64", float_dtype: str = "fp32"
    ) -> None:
        self._config, self._given_task = config, task
        self._normalized_config = (self.NORMALIZED_CONFIG_CLASS or NormalizedConfig)(config)
        self.int_dtype, self.float_dtype = int_dtype, float_dtype

    @property
    def task(self) -> str:
        return bare_task(self._given_task or "feature-extraction")

    @task.setter
    def task(self, task: str) -> None:
        self._given_task = task

    @property
    @abstractmethod
    def inputs(self) -> Mapping[str, Axes]:
        """Each input's name, and the position and name of its dynamic axes."""

    @property
    def outputs(self) -> Sequence[str] | Mapping[str, Axes]:
        """The names of the task's outputs."""
        return _common_outputs(self)

    @property
    def values_override(self) -> dict[str, Any] | None:
        """The fields of the model's config that are set otherwise while it is validated."""
        return {"use_cache": False} if hasattr(self._config, "use_cache") else None

    @property
    def is_torch_support_available(self) -> bool:
        return _is_at_least("torch", self.MIN_TORCH_VERSION)

    @property
    def is_transformers_support_available(self) -> bool:
        return _is_at_least("transformers", self.MIN_TRANSFORMERS_VERSION)

    def generate_dummy_inputs(self, framework: str = "pt", **shapes: Any) -> dict[str, Any]:
        """Random values for `inputs`. The first generator that supports a name makes it; standard names need none."""
        names = list(self.inputs)
        generators = [
            kind(self.task, self._normalized_config, **_shapes_for(kind, shapes))
            for kind in self.DUMMY_INPUT_GENERATOR_CLASSES
        ]
        generators.append(StandardInputGenerator(self.task, self._normalized_config, names, shapes))
        made = {}
        for name in names:
            generator = next((each for each in generators if each.supports_input(name)), None)
            if generator is None:
                raise OnnxproofError(
                    f"{type(self).__name__} has no generator for the input {name}. "
                    "Add a DummyInputGenerator that supports it to DUMMY_INPUT_GENERATOR_CLASSES."
                )
            made[name] = generator.generate(
                name, framework=framework, int_dtype=self.int_dtype, float_dtype=self.float_dtype
            )
        return made


class OnnxConfig(ExporterConfig):
    """An ExporterConfig whose `inputs` default to the task's usual ones, and whose `outputs` name their axes."""

    def __init__(
        self,
        config: Any = None,
        task: str | None = None,
        preprocessors: Sequence[Any] | None = None,
        int_dtype: str = "int64",
        float_dtype: str = "fp32",
    ) -> None:
        super().__init__(config, task, int_dtype, float_dtype)
        self._preprocessors = preprocessors

    @property
    def inputs(self) -> Mapping[str, Axes]:
        return usual_inputs(self.task, self._normalized_config)

    @property
    def outputs(self) -> Mapping[str, Axes]:
        return {name: output_axes(self.task, name) for name in _common_outputs(self)}


def bare_task(name: str) -> str:
    """A task's canonical name. Unknown names pass, since a subclass may serve a task of its own."""
    bare = name.removesuffix(WITH_PAST)
    return SYNONYMS.get(bare, bare)


def is_set(config: ExporterConfig, attribute: str) -> bool:
    """Whether the user's class or object sets it, be it to the default."""
    holders = (config, *(kind for kind in type(config).__mro__ if kind not in (ExporterConfig, OnnxConfig)))
    return any(attribute in vars(holder) for holder in holders)


def _common_outputs(config: ExporterConfig) -> list[str]:
    table = config._TASK_TO_COMMON_OUTPUTS
    if config.task not in table:
        raise OnnxproofError(
            f"The outputs of the task '{config.task}' are not known. Set `outputs` in {type(config).__name__}, "
            f"or choose one of: {', '.join(table)}."
        )
    return list(table[config.task])


def _shapes_for(generator: Callable[..., DummyInputGenerator], given: Mapping[str, Any]) -> dict[str, Any]:
    """The shapes that a generator's constructor takes. Its own defaults come before ours."""
    parameters = inspect.signature(generator).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    own = {name for name, each in parameters.items() if each.default is not each.empty}
    shapes = {name: size for name, size in DEFAULT_SHAPES.items() if name not in own} | dict(given)
    return {name: size for name, size in shapes.items() if takes_any or name in parameters}


def _is_at_least(package: str, minimum: Version | str) -> bool:
    """Whether the installed version suffices. A development build counts as the release that it leads to."""
    installed = _installed(package)
    return installed is not None and Version(Version(installed).base_version) >= Version(str(minimum))


def require_version(package: str, minimum: Version | str, needed_by: str) -> None:
    if not _is_at_least(package, minimum):
        raise MinimumVersionError(
            f"{needed_by} needs {package} {minimum} or newer, and {_installed(package) or 'none'} is installed. "
            f"Upgrade it with: pip install '{package}>={minimum}'"
        )


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
