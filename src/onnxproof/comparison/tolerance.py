"""The tolerances that the user set, in general and per output."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import some_of

ToleranceOption = float | Mapping[str, float] | Sequence[str] | None

NAMES_LISTED = 10


@dataclass(frozen=True)
class Tolerances:
    """Limits for `abs(actual - desired) <= atol + rtol * abs(desired)`. `Tolerances()` sets none."""

    atol: float | None = None
    rtol: float | None = None
    atol_by_output: Mapping[str, float] = field(default_factory=dict)
    rtol_by_output: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def parse(cls, atol: ToleranceOption = None, rtol: ToleranceOption = None) -> "Tolerances":
        """Read each from a number, a mapping of output to number, or strings `VALUE` and `OUTPUT:VALUE`."""
        general_atol, atol_by_output = _parse_option("atol", atol)
        general_rtol, rtol_by_output = _parse_option("rtol", rtol)
        return cls(general_atol, general_rtol, atol_by_output, rtol_by_output)

    def for_output(self, name: str) -> tuple[float, float] | None:
        """(atol, rtol) for one output, or None if the user set neither. Setting only one makes the other 0."""
        atol = self.atol_by_output.get(name, self.atol)
        rtol = self.rtol_by_output.get(name, self.rtol)
        return None if atol is None and rtol is None else (atol or 0.0, rtol or 0.0)

    def of_network(self, network: str) -> "Tolerances":
        """With only those by output that begin with that network, as in `unet/out_sample`, and without that start."""
        prefix = f"{network}/" if network else ""

        def own(limits: Mapping[str, float]) -> dict[str, float]:
            return {name.removeprefix(prefix): limit for name, limit in limits.items() if name.startswith(prefix)}

        return Tolerances(self.atol, self.rtol, own(self.atol_by_output), own(self.rtol_by_output))

    def check_networks(self, networks: Sequence[str]) -> None:
        """Refuse a tolerance for an output that names none of a pipeline's networks."""
        for name in (*self.atol_by_output, *self.rtol_by_output):
            if name.rpartition("/")[0] not in networks:
                raise OnnxproofError(
                    f"A tolerance is set for {name!r}. In a pipeline, put the network first, as in "
                    f"{networks[0]}/OUTPUT:1e-3. The networks are: {', '.join(networks)}."
                )

    def check_names(self, known: Collection[str]) -> None:
        """Refuse a tolerance for an output that does not exist: a typing slip would otherwise be ignored."""
        for option, by_output in (("atol", self.atol_by_output), ("rtol", self.rtol_by_output)):
            for name in by_output:
                if name not in known:
                    raise OnnxproofError(f"{option} is set for {name!r}, which is not an output. {_hint(name, known)}")


def _parse_option(option: str, given: ToleranceOption) -> tuple[float | None, dict[str, float]]:
    if given is None:
        return None, {}
    if isinstance(given, Mapping):
        return None, {name: _parse_limit(option, value) for name, value in given.items()}
    general = None
    by_output = {}
    entries: Iterable[object] = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    for entry in entries:
        # The last colon, because TensorFlow's outputs have names like "logits:0".
        name, _, value = entry.rpartition(":") if isinstance(entry, str) else ("", "", entry)
        if name:
            by_output[name] = _parse_limit(option, value)
        else:
            general = _parse_limit(option, value)
    return general, by_output


def _parse_limit(option: str, value: Any) -> float:
    try:
        limit = float(value)
    except (TypeError, ValueError):
        advice = "Give VALUE or OUTPUT:VALUE, such as 1e-4 or logits:1e-4."
        raise OnnxproofError(f"{option} must be a number, not {value!r}. {advice}") from None
    if not limit >= 0:  # also true of NaN
        raise OnnxproofError(f"{option} must be 0 or more, not {value!r}.")
    return limit


def _hint(name: str, known: Collection[str]) -> str:
    if nearest := get_close_matches(str(name), list(known), n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"The outputs are: {some_of(map(repr, known), NAMES_LISTED) or 'none'}."
