"""What a diffusion pipeline's clients do around its networks: the scheduler's steps, and the scaling of latents."""

import inspect
import re
from typing import Any

from onnxproof.core.text import some_of
from onnxproof.detection.pipelines import INDEX_FILE, components
from onnxproof.side_files.comparison import Comparison, Failure, Subject, attempt, setting_differences
from onnxproof.side_files.folder import CONFIG, SideFolder

_SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
_STEP_COUNTS = (4, 25)
_CLOSE = 1e-5
# What pipelines read from the index and from their networks' configs, with the value that stands for a missing one.
_PIPELINE_SETTINGS = {"force_zeros_for_empty_prompt": True, "requires_aesthetics_score": False}
_NETWORK_SETTINGS = {
    **dict.fromkeys(("sample_size", "in_channels", "latent_channels", "block_out_channels", "time_cond_proj_dim")),
    **dict.fromkeys(("shift_factor", "latents_mean", "latents_std")),
    "scaling_factor": 0.18215,
    "guidance_embeds": False,
}
# A shift that depends on the image's size is worked out by the pipeline, not by the scheduler.
_SHIFT_SETTINGS = ("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len")


def _scheduler(folder: SideFolder) -> Any:
    """Of the class that the index names, as a pipeline loads it. Only diffusers' own classes are looked at."""
    import diffusers

    config = folder.json(_SCHEDULER_CONFIG)
    _, name = components(folder.json(INDEX_FILE)).get("scheduler") or ("", config["_class_name"])
    kind = getattr(diffusers, name)
    if not issubclass(kind, diffusers.SchedulerMixin):
        raise TypeError(f"{name} is no scheduler")
    return kind.from_config(config)


def _scheduler_settings(folder: SideFolder) -> dict[str, Any]:
    scheduler = _scheduler(folder)
    taken = inspect.signature(type(scheduler)).parameters
    return {"the class": type(scheduler).__name__} | {key: scheduler.config.get(key) for key in taken}


def _trajectory(folder: SideFolder) -> list[Any]:
    """The timesteps, and the latents before and after each step, for made-up predictions."""
    import torch

    found = []
    for count in _STEP_COUNTS:
        scheduler, generator = _scheduler(folder), torch.Generator().manual_seed(0)
        shifts = scheduler.config.get("use_dynamic_shifting")
        scheduler.set_timesteps(count, **({"mu": 1.0} if shifts else {}))
        seeded = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latents = torch.randn(1, 4, 8, 8, generator=generator) * getattr(scheduler, "init_noise_sigma", 1)
        found += [scheduler.timesteps, torch.tensor([scheduler.config.get(x, 0) for x in _SHIFT_SETTINGS if shifts])]
        for timestep in scheduler.timesteps:
            scaled = getattr(scheduler, "scale_model_input", lambda x, _: x)(latents, timestep)
            prediction = torch.randn(latents.shape, generator=generator)
            latents = scheduler.step(prediction, timestep, latents, **seeded).prev_sample
            found += [scaled, latents]
    return [each.double() for each in found]


def _steps_alike(comparison: Comparison) -> bool:
    expected, actual = attempt(_trajectory, comparison.original), attempt(_trajectory, comparison.copy)
    if isinstance(expected, Failure) or isinstance(actual, Failure) or len(expected) != len(actual):
        return False
    pairs = zip(expected, actual, strict=True)
    return all(one.shape == other.shape and other.allclose(one, _CLOSE, _CLOSE) for one, other in pairs)


def _compare_scheduler(comparison: Comparison) -> None:
    named = [components(each.json(INDEX_FILE)).get("scheduler") for each in (comparison.original, comparison.copy)]
    file = INDEX_FILE if all(named) and named[0] != named[1] else _SCHEDULER_CONFIG
    differences = setting_differences(*comparison.both(file, _scheduler_settings))
    if differences and not _steps_alike(comparison):
        comparison.fault(file, f"makes a scheduler that takes other steps: it has {some_of(differences, 2)}")


def _settings_subject(what: str, file: str, defaults: dict[str, Any]) -> Subject:
    def read(folder: SideFolder) -> dict[str, Any]:
        return {key: folder.json(file).get(key, default) for key, default in defaults.items()}

    def compare(comparison: Comparison) -> None:
        expected, actual = comparison.both(file, read)
        # Each class has its own default sizes, which a newer library spells out.
        stated = comparison.original.json(file)
        unstated = [key for key in ("sample_size", "in_channels", "latent_channels") if key not in stated]
        comparison.require_settings(file, {k: v for k, v in expected.items() if k not in unstated}, actual)

    return Subject(what, re.compile(re.escape(file)), lambda folder: file in folder, compare)


SCHEDULER = Subject(
    "the scheduler",
    re.compile(r"model_index\.json|scheduler/.*"),
    lambda folder: _SCHEDULER_CONFIG in folder,
    _compare_scheduler,
)
PIPELINE_SETTINGS = _settings_subject("the pipeline's settings", INDEX_FILE, _PIPELINE_SETTINGS)
NETWORK_SETTINGS = _settings_subject("the settings", CONFIG, _NETWORK_SETTINGS)
