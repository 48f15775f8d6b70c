"""One folder's side files against the original's, and what came of it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from onnxproof.core.case import Sample
from onnxproof.core.errors import first_line
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.side_files.folder import SideFolder

Value = TypeVar("Value")
_LONGEST_SHOWN = 120


@dataclass
class Outcome:
    """`same` names the subjects whose files are the original's own, and `alike` those that were seen to agree."""

    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    same: list[str] = field(default_factory=list)
    alike: list[str] = field(default_factory=list)


class NotComparableError(Exception):
    """The original gives nothing to hold the folder against."""


class UnusableError(Exception):
    """The folder's files fail where the original's work. The finding is already made."""


@dataclass(frozen=True)
class Failure:
    """What a library raised, in place of a result."""

    cause: str


def attempt(work: Callable[..., Value], *arguments: Any) -> Value | Failure:
    try:
        return work(*arguments)
    except (MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        cause = first_line(error).rstrip(".")
        return Failure(f"{cause} is missing" if isinstance(error, KeyError) else cause)


@dataclass(frozen=True)
class Comparison:
    """`copy` is the folder under test. `place` goes before its files' names in messages, as in `onnx/`."""

    original: SideFolder
    copy: SideFolder
    signature: Signature
    samples: Sequence[Sample] = ()
    place: str = ""
    outcome: Outcome = field(default_factory=Outcome)

    def under(self, folder: str) -> "Comparison":
        original, copy = self.original.under(folder), self.copy.under(folder)
        return replace(self, original=original, copy=copy, place=f"{self.place}{folder}/")

    def differing(self, pattern: re.Pattern[str]) -> list[str]:
        """The files that are not the same on both sides. Those that the copy holds come first."""
        names = dict.fromkeys([*self.copy.named(pattern), *self.original.named(pattern)])
        return [name for name in names if not self.copy.has_same(name, self.original)]

    def expected(self, read: Callable[[SideFolder], Value]) -> Value:
        if isinstance(value := attempt(read, self.original), Failure):
            raise NotComparableError(f"the original's cannot be used ({value.cause})")
        return value

    def both(self, file: str, read: Callable[[SideFolder], Value]) -> tuple[Value, Value]:
        """What `read` makes of the original, and of the copy. If only the copy fails, `file` is at fault."""
        expected = self.expected(read)
        if isinstance(actual := attempt(read, self.copy), Failure):
            self.fault(file, f"cannot be used: {actual.cause}")
            raise UnusableError
        return expected, actual

    def culprits(self, suspects: Sequence[str], is_sound: Callable[[SideFolder], bool]) -> Sequence[str]:
        """The one file whose original version mends the copy, or else all of them."""
        if len(suspects) > 1:
            for name in suspects:
                if attempt(is_sound, self.copy.with_files_of(self.original, name)) is True:
                    return [name]
        return suspects

    def fault(self, files: str | Sequence[str], problem: str, advice: str = "") -> None:
        """A file gets one finding: the first. `problem` goes on from its name."""
        names = [files] if isinstance(files, str) else list(files)
        if any(each.file == self.place + name for each in self.outcome.findings for name in names):
            return
        file = self.place + names[0]
        subject = file if names[0] in self.copy else f"{file} is missing, so the folder"
        subject = subject if len(names) == 1 else f"The folder, with {some_of(self.place + each for each in names)},"
        self.damage(names[0], f"{subject} {problem}. {advice or self._advice(names)}")

    def damage(self, file: str, message: str) -> None:
        self.outcome.findings.append(Finding(kind="side_files", message=message, file=self.place + file))

    def _advice(self, names: Sequence[str]) -> str:
        copied, foreign = ([name for name in names if (name in self.original) is has] for has in (True, False))
        steps = [f"copy the original's {', '.join(copied)} there"] if copied else []
        steps += [f"delete {', '.join(foreign)}, which the original does not have"] if foreign else []
        text = ", and ".join(steps)
        return f"{text[0].upper()}{text[1:]}."

    def require_settings(self, file: str, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
        """For settings that clients take as they are, once both sides are spelled alike."""
        if differences := setting_differences(expected, actual):
            key = next(key for key in expected if actual.get(key) != expected[key])
            advice = "" if file in self.original else f"Set {key} to {shown(expected[key])} there."
            self.fault(file, f"has {some_of(differences)}", advice)

    def remark(self, file: str, text: str) -> None:
        self.outcome.notes.append(f"{self.place}{file} {text}.")

    def leave_out(self, what: str, why: str) -> None:
        self.outcome.untested.append(Untested(what=self.located(what), why=why))

    def located(self, what: str) -> str:
        return f"{what} in {self.place}" if self.place else what


@dataclass(frozen=True)
class Subject:
    """One thing that clients take from a folder, such as the tokenizer. Only `files` bear on it.

    `compare` makes the findings, and may say in a few words what it tried. A subject that only exports have
    `derives_from` something else in the original.
    """

    what: str
    files: re.Pattern[str]
    is_held: Callable[[SideFolder], bool]
    compare: Callable[[Comparison], str | None]
    matters: Callable[[Signature], bool] = lambda _: True
    derives_from: Callable[[SideFolder], bool] | None = None


def setting_differences(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[str]:
    """Each of the expected settings that is otherwise, in words."""
    return [_difference(key, value, actual.get(key)) for key, value in expected.items() if actual.get(key) != value]


def _difference(key: str, expected: Any, actual: Any) -> str:
    if isinstance(expected, Mapping) and isinstance(actual, Mapping):
        inner = next(each for each in (*expected, *actual) if expected.get(each, ()) != actual.get(each, ()))
        return _difference(f"{key}[{inner!r}]", expected.get(inner), actual.get(inner))
    if isinstance(expected, frozenset) and isinstance(actual, frozenset) and len(expected) > 4:
        changes = (("without", expected - actual), ("with", actual - expected))
        return f"{key} {' and '.join(f'{word} {shown(each)}' for word, each in changes if each)}, unlike the original"
    found = f"no {key}" if actual is None else f"{key} {shown(actual)}"
    return f"{found} where the original has {'none' if expected is None else shown(expected)}"


def shown(value: object) -> str:
    """A value for a message, on one line."""
    if isinstance(value, frozenset):
        value = next(iter(value)) if len(value) == 1 else sorted(value, key=lambda each: (len(str(each)), str(each)))
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[: _LONGEST_SHOWN - 3]}..."


def around_difference(expected: Sequence[Any], actual: Sequence[Any], reach: int) -> tuple[str, str]:
    """Both sequences for a message, near the first place where they differ."""
    pairs: Iterable[tuple[Any, Any]] = zip(expected, actual, strict=False)
    first = next((n for n, (one, other) in enumerate(pairs) if one != other), min(len(expected), len(actual)))
    start, stop = max(first - reach, 0), first + reach + 1

    def part(whole: Sequence[Any]) -> str:
        return f"{'...' * bool(start)}{whole[start:stop]!r}{'...' * (len(whole) > stop)}"

    return part(expected), part(actual)
