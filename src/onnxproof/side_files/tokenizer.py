"""The tokenizer: each file that a client may read alone, and then all of them as transformers reads them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from onnxproof.side_files import texts
from onnxproof.side_files.comparison import (
    Comparison,
    Failure,
    NotComparableError,
    Subject,
    around_difference,
    attempt,
    setting_differences,
    shown,
)
from onnxproof.side_files.folder import CONFIG, SideFolder
from onnxproof.side_files.stages import TOKENIZER_CONFIG, UNLIMITED, longest_text, network_stage_settings
from onnxproof.side_files.texts import Row
from onnxproof.side_files.tokenizer_readers import AutoReader, FileReader, Reader, SentencePieceReader

_WHOLE = "tokenizer.json"
_SPELLINGS = "normalizer.json"  # Whisper's, for normalising transcripts
_PIECES = re.compile(r"[^/]+\.(spm|model(\.v\d+)?)")
_LISTS = re.compile(r"[^/]*vocab[^/]*\.(txt|json)|merges\.txt")
_VOCABULARY = re.compile(rf"tokenizer\.json|tekken\.json|[^/]*vocab[^/]*|[^/]+\.tiktoken|{_PIECES.pattern}")
TOKENIZER_FILES = re.compile(
    rf"{_VOCABULARY.pattern}|[^/]*token[^/]*|merges\.txt|bpe\.codes|dict\.txt|normalizer\.json"
)
_FILES = re.compile(rf"{TOKENIZER_FILES.pattern}|config\.json")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@dataclass(frozen=True)
class _Trial:
    """Holds readers against `references`, the original's. To agree with either one is enough.

    A `tidy` trial has only single spaces, and none beside a special token.
    """

    comparison: Comparison
    references: Sequence[Reader]
    tidy: bool = False

    def problem(self, reader: Reader) -> str | None:
        """The first way in which it differs, on the shortest text."""
        if problem := _vocabulary_problem(reader.vocabulary, [each.vocabulary for each in self.references]):
            return problem
        row = next((row for row in self._rows(reader) if self._problem_on(reader, row)), None)
        if row is None:
            return None
        return self._problem_on(reader, texts.shortest(row, lambda each: bool(self._problem_on(reader, each))))

    def _rows(self, reader: Reader) -> Iterator[Row]:
        rows = [*texts.built_in_rows(), *texts.users_rows(self.comparison.samples)]
        # Clients of such a model lower the case first, and its library may have saved that step in the tokenizer.
        lowers = network_stage_settings(self.comparison.original).get("do_lower_case")
        added = sorted({token for each in (reader, *self.references) for token in each.added_tokens})
        special = [("".join(added),)] if self.tidy else texts.rows_around(added)
        words = self._every_word(reader, leaving_out=set(added))
        for row in chain(rows, special, words):
            cased = map(str.lower, row) if lowers else row
            yield tuple(" ".join(text.split()) if self.tidy else text for text in cased)

    def _every_word(self, reader: Reader, leaving_out: set[str]) -> Iterator[Row]:
        """Each token's own text, which shows a lost merge however rare it is."""
        if all(reader.splitting != each.splitting for each in self.references):
            first = self.references[0]
            words = (attempt(first.decode, [index]) for index in sorted(first.vocabulary.values()))
            yield from texts.lines_of([word for word in words if isinstance(word, str) and word not in leaving_out])

    def _problem_on(self, reader: Reader, row: Row) -> str | None:
        subject, actual, problems = " and ".join(map(shown, row)), attempt(reader.encode, row), []
        for reference in self.references:
            if isinstance(expected := attempt(reference.encode, row), Failure):
                continue
            if isinstance(actual, Failure):
                return f"fails on {subject}: {actual.cause}"
            if actual.ids != expected.ids:
                wanted, found = around_difference(self._tokens(expected.ids), self._tokens(actual.ids), 4)
                problems.append(f"turns {subject} into {found}, and the original into {wanted}")
            elif self._takes_segments and actual.segments != expected.segments:
                wanted, found = around_difference(expected.segments, actual.segments, 4)
                problems.append(f"gives {subject} the token_type_ids {found}, and the original {wanted}")
            elif problem := self._decoding_problem(reader, reference, expected.ids):
                problems.append(problem)
            else:
                return None
        return next(iter(problems), None)

    def _decoding_problem(self, reader: Reader, reference: Reader, ids: list[int]) -> str | None:
        for with_special in (True, False):
            expected, actual = (
                attempt(lambda each, kept: each.decode(ids, with_special=kept), each, with_special)
                for each in (reference, reader)
            )
            if isinstance(expected, Failure) or actual == expected:
                continue
            subject = shown(self._tokens(ids)) + ("" if with_special else ", skipping special tokens,")
            if isinstance(actual, Failure):
                return f"cannot decode {subject}: {actual.cause}"
            wanted, found = around_difference(expected, actual, 30)
            return f"decodes {subject} as {found}, and the original as {wanted}"
        return None

    @cached_property
    def _takes_segments(self) -> bool:
        return any(spec.role == "segments" for spec in self.comparison.signature.inputs)

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {index: token for each in self.references for token, index in each.vocabulary.items()}

    def _tokens(self, ids: Sequence[int]) -> list[str | int]:
        return [self._spellings.get(index, index) for index in ids]


def _vocabulary_problem(actual: Mapping[str, int], references: Sequence[Mapping[str, int]]) -> str | None:
    if any(actual == each for each in references):
        return None
    expected = references[0]
    tokens = dict.fromkeys([*sorted(expected, key=expected.__getitem__), *sorted(actual)])
    wrong = [token for token in tokens if all(actual.get(token) != each.get(token) for each in references)]
    if not wrong:
        return None
    found, wanted = (f"the id {each[wrong[0]]}" if wrong[0] in each else "no id" for each in (actual, expected))
    count = f" ({len(wrong):,} tokens differ)" if wrong[1:] else ""
    return f"gives the token {shown(wrong[0])} {found}, and the original {wanted}{count}"


def _auto_reader(folder: SideFolder) -> Reader:
    return AutoReader(folder.loaded("tokenizer"))


def _file_reader(folder: SideFolder) -> FileReader:
    return FileReader(folder.view / _WHOLE)


def _compare_whole_file(comparison: Comparison, references: Sequence[Reader]) -> None:
    original = comparison.original
    if isinstance(reader := attempt(_file_reader, comparison.copy), Failure):
        if any(each.is_of_tokenizers for each in references):
            comparison.fault(_WHOLE, f"cannot be loaded by the tokenizers library: {reader.cause}")
        else:  # transformers.js has a dialect of its own for such tokenizers
            comparison.leave_out(_WHOLE, "the tokenizers library can load neither it nor the original's tokenizer")
    elif problem := _Trial(comparison, references).problem(reader):
        # No conversion of a SentencePiece model is exact, and each release of transformers has its own.
        is_converted = _WHOLE not in original and original.named(_PIECES)
        if is_converted and not _Trial(comparison, references, tidy=True).problem(reader):
            comparison.remark(_WHOLE, f"was converted from SentencePiece, and differs on unusual spacing: it {problem}")
        else:
            comparison.fault(_WHOLE, problem)
    elif reader.stored_cut and all(getattr(each, "stored_cut", None) != reader.stored_cut for each in references):
        comparison.remark(_WHOLE, f"has the tokenizers library cut texts at {reader.stored_cut} tokens by default")


def _entries(folder: SideFolder, name: str) -> Mapping[str, int]:
    """A list of tokens with their ids, or of merges with their ranks."""
    if name.endswith(".json"):
        return folder.json(name)
    lines = folder.paths[name].read_text("utf-8").removesuffix("\n").split("\n")
    if name == "merges.txt":
        lines = [line for line in lines if line and not line.startswith("#version")]
    return {line: index for index, line in enumerate(lines)}


def _entries_of_whole_file(folder: SideFolder, name: str) -> Mapping[str, int]:
    model = folder.json(_WHOLE)["model"]
    if name != "merges.txt":
        return {token: int(model["vocab"][token]) for token in model["vocab"]}
    return {each if isinstance(each, str) else " ".join(each): rank for rank, each in enumerate(model["merges"])}


def _compare_list(comparison: Comparison, name: str, readers: Sequence[Reader]) -> None:
    found = [attempt(read, comparison.original, name) for read in (_entries, _entries_of_whole_file)]
    references = [each for each in found if not isinstance(each, Failure)]
    references += [each.vocabulary for each in readers if name != "merges.txt"]
    if not references:
        comparison.leave_out(name, "the original has no such list")
    elif isinstance(actual := attempt(_entries, comparison.copy, name), Failure):
        comparison.fault(name, f"cannot be read: {actual.cause}")
    elif name == "merges.txt":
        if all(list(actual) != list(each) for each in references):
            wanted, merges = around_difference(list(references[0]), list(actual), 1)
            comparison.fault(name, f"has the merges {merges}, and the original {wanted}")
    elif problem := _vocabulary_problem(actual, references):
        comparison.fault(name, problem)


def _compare_pieces(comparison: Comparison, name: str) -> None:
    own = name if name in comparison.original else next(iter(comparison.original.named(_PIECES)), None)
    if own is None or isinstance(reference := attempt(SentencePieceReader, comparison.original.paths[own]), Failure):
        comparison.leave_out(name, "the original has no SentencePiece model")
    elif isinstance(reader := attempt(SentencePieceReader, comparison.copy.paths[name]), Failure):
        comparison.fault(name, f"is no SentencePiece model: {reader.cause}")
    elif problem := _Trial(comparison, [reference]).problem(reader):
        comparison.fault(name, problem)


def _settings(folder: SideFolder) -> dict[str, object]:
    """The special tokens, and the sides on which transformers pads and cuts."""
    tokenizer = folder.loaded("tokenizer")
    roles = {role: str(token) for role in _ROLES if (token := getattr(tokenizer, role, None))}
    return roles | {side: getattr(tokenizer, side, None) for side in ("padding_side", "truncation_side")}


def _settings_problem(comparison: Comparison, copy: SideFolder) -> str | None:
    expected, actual = _settings(comparison.original), _settings(copy)
    if comparison.signature.decoding:  # a generating client chooses its own padding
        expected = {key: value for key, value in expected.items() if not key.endswith("_side")}
    if TOKENIZER_CONFIG not in copy:
        expected = {key: value for key, value in expected.items() if key in actual}
    if differences := setting_differences(expected, actual):
        return f"has {differences[0]}"
    cut, longest = copy.loaded("tokenizer").model_max_length, longest_text(comparison.original)
    positions = comparison.original.json(CONFIG).get("max_position_embeddings")
    if positions and comparison.original.loaded("tokenizer").model_max_length <= positions < cut < UNLIMITED:
        return f"has model_max_length {cut}, so transformers passes on texts that are over the {positions} positions"
    if longest and cut < longest - 2 * (longest == positions):  # some models keep two positions for padding
        return f"has model_max_length {cut}, so transformers cuts texts that the original reads up to {longest} tokens"
    return None


def _compare_in_transformers(comparison: Comparison, reference: Reader) -> None:
    trial = _Trial(comparison, [reference])

    def problem(copy: SideFolder) -> str | None:
        if isinstance(reader := attempt(_auto_reader, copy), Failure):
            return f"gives no tokenizer in transformers. {reader.cause}"
        found = trial.problem(reader)
        return f"makes a tokenizer in transformers that {found}" if found else _settings_problem(comparison, copy)

    # What is already known to be wrong gets no second finding, and its mending must not uncover one.
    faulty = [str(each.file).removeprefix(comparison.place) for each in comparison.outcome.findings]
    mended = [name for name in faulty if _FILES.fullmatch(name) and name in comparison.original]
    lent = [CONFIG] if CONFIG not in comparison.copy else []
    comparison = replace(comparison, copy=comparison.copy.with_files_of(comparison.original, *mended, *lent))
    if (suspects := comparison.differing(_FILES)) and (found := attempt(problem, comparison.copy)):
        culprits = comparison.culprits(suspects, lambda copy: not problem(copy))
        comparison.fault(culprits, f"cannot be used: {found.cause}" if isinstance(found, Failure) else found)


def _compare(comparison: Comparison) -> str:
    auto, whole = (attempt(read, comparison.original) for read in (_auto_reader, _file_reader))
    references = [each for each in (whole, auto) if not isinstance(each, Failure)]
    if isinstance(auto, Failure) and not references:
        raise NotComparableError(f"the original's cannot be used ({auto.cause})")
    for name in (name for name in comparison.differing(TOKENIZER_FILES) if name in comparison.copy):
        if name == _WHOLE:
            _compare_whole_file(comparison, references)
        elif _LISTS.fullmatch(name):
            _compare_list(comparison, name, references)
        elif _PIECES.fullmatch(name):
            _compare_pieces(comparison, name)
        elif name == _SPELLINGS and name in comparison.original:
            comparison.require_settings(name, *comparison.both(name, lambda each: {"spellings": each.json(_SPELLINGS)}))
    if isinstance(auto, Failure):
        comparison.leave_out("the tokenizer in transformers", f"the original's cannot be used ({auto.cause})")
    elif CONFIG in comparison.copy or TOKENIZER_CONFIG in comparison.copy:
        _compare_in_transformers(comparison, auto)
    else:
        comparison.leave_out("the tokenizer in transformers", "the folder has no config that names its class")
    rows = (*texts.built_in_rows(), *texts.users_rows(comparison.samples))
    tried = sum(not isinstance(attempt(references[0].encode, row), Failure) for row in rows)
    return f"all {len(references[0].vocabulary):,} tokens, and {tried:,} texts"


TOKENIZER = Subject("the tokenizer", _FILES, lambda folder: bool(folder.named(_VOCABULARY)), _compare)
