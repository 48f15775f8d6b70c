"""What the rest of the program may ask of an original, wherever it lives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxproof.cases.media_probes import MediaProbe
from onnxproof.core.case import Array, Arrays, Case, RawBatch
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import FLOAT32_BITS
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.processes.spool import Spooled
from onnxproof.sources.weights import Weight

_MOST_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Description:
    """What an original says of itself. `reference` says in words what runs.

    `unloaded` names weights that the checkpoint lacks and no output needs. `samples` are the user's cases from which
    the signature was learnt. An original `takes_noise` if generated values are much like its real input.
    One that the probes cannot feed has `own_cases` in their place. `default_inputs` are left out of every case.
    """

    signature: Signature
    reference: str
    notes: tuple[str, ...] = ()
    unloaded: tuple[str, ...] = ()
    samples: tuple[Case, ...] = ()
    untested: tuple[Untested, ...] = ()
    takes_noise: bool = False
    own_cases: tuple[Case, ...] | None = None
    default_inputs: tuple[str, ...] = ()
    is_torchscript: bool = False
    initial_state: Mapping[str, Array] = field(default_factory=dict)  # of the inputs that are a module's buffers


@dataclass(frozen=True)
class Arithmetic:
    """How an original computes a case. The gap between two ways is its rounding noise."""

    kind: Literal["plain", "float64", "perturbed", "rounded", "other_ties"] = "plain"
    draw: int = 0
    bits: int = FLOAT32_BITS
    ties_in_order: bool = False


class Original(ABC):
    """One network as its own library runs it. Each run gives the outputs of each step."""

    @abstractmethod
    def describe(self) -> Description:
        """May run the model. It is the first call that does, so that the process can be forked until then."""

    @abstractmethod
    def run(self, case: Case) -> Iterator[Arrays]: ...

    @abstractmethod
    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        """With last bits changed at random, which shows how far rounding can move the result."""

    def run_precisely(self, case: Case) -> Iterator[Arrays]:
        """In float64, where the library can."""
        return self.run_perturbed(case, 0)

    def run_rounded(self, case: Case, bits: int, draw: int) -> Iterator[Arrays]:
        """Keeping only `bits` of each mantissa, where the library can."""
        return self.run_perturbed(case, draw)

    def run_with_other_ties(self, case: Case) -> Iterator[Arrays]:
        """With equal scores sorted in another order. Nothing if the library fixes their order, or sorts none."""
        return iter(())

    def with_ties_in_order(self, *, widened: bool) -> AbstractContextManager[object]:
        """While it is entered, the first of equal scores is sorted first, where the library promises no order."""
        return nullcontext()

    def carried_state(self, case: Case) -> list[str]:
        """The tensors in which it remembers a call, if they change the result of the next."""
        return []

    def rounding_gain(self, bits: int) -> float:
        """The factor from the noise of `run_rounded` to that of true rounding."""
        return 2.0 ** (FLOAT32_BITS - bits) / 2  # a changed last bit moves every later sum by more than that bit

    def match_cache_mode(self, cached: bool) -> None:  # noqa: B027
        """Keep a KV cache exactly if the graphs do. Some decoders mask padding ids only when they have none."""

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        """The samples through the model's own processor. None if it has none for their kind."""
        return None

    def media_inputs(self, probe: MediaProbe, seed: int, most_work: float) -> Arrays | None:
        """Text with generated images or audio in it, unless that is more work. Only asked if there is `Media`."""
        raise NotImplementedError

    def weights(self) -> list[Weight]:
        """All that a graph's weights are audited against."""
        return []

    def token_tables(self) -> Mapping[str, Array]:
        """The embedding tables that token ids select from."""
        return {}

    def complete_side_files(self, folder: Path) -> None:  # noqa: B027
        """Add what clients need and the checkpoint lacks."""


def random_weights_error(source: str, task: str | None, names: list[str]) -> OnnxproofError:
    return OnnxproofError(
        f"{source} lacks weights that {task} needs, or has them in another shape, so they would be random: "
        f"{some_of(names, _MOST_NAMES_SHOWN)}. Give a checkpoint that was trained for this task, or another --task."
    )


def run(original: Original, case: Case, arithmetic: Arithmetic, spool: Path) -> Spooled:
    widened = arithmetic.kind == "float64"
    with original.with_ties_in_order(widened=widened) if arithmetic.ties_in_order else nullcontext():
        return Spooled.write(_steps(original, case, arithmetic), spool)


def _steps(original: Original, case: Case, arithmetic: Arithmetic) -> Iterator[Arrays]:
    match arithmetic.kind:
        case "plain":
            steps = original.run(case)
        case "float64":
            steps = original.run_precisely(case)
        case "perturbed":
            steps = original.run_perturbed(case, arithmetic.draw)
        case "rounded":
            steps = original.run_rounded(case, arithmetic.bits, arithmetic.draw)
        case "other_ties":
            steps = original.run_with_other_ties(case)
    return steps
