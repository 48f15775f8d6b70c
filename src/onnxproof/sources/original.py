"""What the rest of the program may ask of an original, wherever it lives."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onnxproof.core.case import Array, Arrays, Case, Runner
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Untested
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Signature
from onnxproof.processes.spool import Spooled

_MOST_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Description:
    """`reference` says in words what runs; `unloaded` names weights that the checkpoint lacks and no output needs."""

    signature: Signature
    reference: str
    notes: tuple[str, ...] = ()
    unloaded: tuple[str, ...] = ()
    samples: tuple[Case, ...] = ()  # from which the signature was learnt
    untested: tuple[Untested, ...] = ()


class Original(Runner, Protocol):
    def describe(self) -> Description:
        """May run the model. It is the first call that does, so that the process can be forked until then."""
        ...

    def run_precisely(self, case: Case) -> Iterator[Arrays]:
        """In float64 where the library can, and otherwise as `run_perturbed`."""
        ...

    def run_perturbed(self, case: Case, draw: int) -> Iterator[Arrays]:
        """With last bits changed at random, which shows how far rounding can move the result."""
        ...

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        """Through the model's own processor. None if it has none for this kind of sample."""
        ...

    def token_tables(self) -> Mapping[str, Array]:
        """The embedding tables that token ids select from."""
        ...

    def complete_side_files(self, folder: Path) -> None:
        """Add what consumers need and the checkpoint lacks."""
        ...


def random_weights_error(source: str, task: str | None, names: list[str]) -> OnnxproofError:
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    more = f" and {len(names) - _MOST_NAMES_SHOWN} more" if len(names) > _MOST_NAMES_SHOWN else ""
    return OnnxproofError(
        f"{source} lacks weights that {task} needs, or has them in another shape, so they would be random: "
        f"{shown}{more}. Give a checkpoint that was trained for this task, or another --task."
    )


def describe(original: Original) -> Description:
    return original.describe()


def stand_for(original: Original, signature: Signature) -> None:
    """Some decoders mask padding ids only when they have no cache, so the original keeps one if the graphs do."""
    if signature.decoding and hasattr(original, "keeps_cache"):
        original.keeps_cache = signature.decoding.cached


def run(runner: Runner, case: Case, spool: Path) -> Spooled:
    return Spooled.write(runner.run(case), spool)


def run_precisely(original: Original, case: Case, spool: Path) -> Spooled:
    return Spooled.write(original.run_precisely(case), spool)


def run_perturbed(original: Original, case: Case, draw: int, spool: Path) -> Spooled:
    return Spooled.write(original.run_perturbed(case, draw), spool)


def preprocess(original: Original, batch: RawBatch) -> Arrays | None:
    return original.preprocess(batch)


def complete_side_files(original: Original, folder: Path) -> None:
    original.complete_side_files(folder)
