"""Groups the user's texts, images and audio into the rows of cases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, groupby, islice

from onnxproof.cases.built_in import built_in_batches, kinds_taken
from onnxproof.core.samples import AudioSample, ImageSample, RawBatch, RawSample, TextSample
from onnxproof.core.signature import Signature

KINDS = {TextSample: "text", ImageSample: "images", AudioSample: "audio"}
# Padding audio with silence would change what the model hears.
_MOST_ROWS = {"text": 8, "images": 4, "audio": 1}
_MOST_PADDED_CHARACTERS = 4000


def groups(signature: Signature, samples: Sequence[RawSample]) -> Iterator[list[RawSample]]:
    """Samples that can share a case. Never more rows than a batch axis can have, since fitting would drop them."""
    for _, alike in groupby(samples, _likeness):
        group: list[RawSample] = []
        for sample in alike:
            if group and not _fits(signature, [*group, sample]):
                yield group
                group = []
            group.append(sample)
        yield group


def batch_of(signature: Signature, group: Sequence[RawSample]) -> RawBatch:
    """One batch of a group. A model of text and images gets built-in samples for the kind that the group lacks."""
    texts = [each for each in group if isinstance(each, TextSample)]
    batch = RawBatch(
        _name(group),
        tuple(each.text for each in texts),
        tuple(each.pair for each in texts if each.pair is not None),
        tuple(each.image for each in group if isinstance(each, ImageSample)),
        tuple(each.audio for each in group if isinstance(each, AudioSample)),
    )
    if len(kinds_taken(signature)) == 1:
        return batch
    spare = built_in_batches()[0]
    return replace(
        batch,
        texts=batch.texts or tuple(islice(cycle(spare.texts[:2]), len(group))),
        images=batch.images or spare.images * len(group),
        audio=batch.audio or spare.audio * len(group),
    )


def _likeness(sample: RawSample) -> object:
    if isinstance(sample, TextSample):
        return sample.source, sample.pair is None
    # Some processors keep an image's proportions, and cannot stack unequal ones.
    return sample.image.shape if isinstance(sample, ImageSample) else None


def _fits(signature: Signature, group: Sequence[RawSample]) -> bool:
    rows = len(group)
    longest = max((len(each.text) + len(each.pair or "") for each in group if isinstance(each, TextSample)), default=0)
    has_room = all(axis.nearest(rows) >= rows for axis in signature.axes.values() if axis.kind == "batch")
    has_rows = all(spec.shape and spec.shape[0] != 1 for spec in signature.inputs)
    small = rows <= _MOST_ROWS[KINDS[type(group[0])]] and rows * longest <= _MOST_PADDED_CHARACTERS
    # Cutting rows that are padded on the left to a fixed length would leave the short ones only their padding.
    is_cut_as_padded = signature.decoded_axis in set(signature.axes) - set(signature.dynamic_axes)
    return small and has_room and has_rows and not is_cut_as_padded


def _name(group: Sequence[RawSample]) -> str:
    first, last = group[0], group[-1]
    if isinstance(first, TextSample) and isinstance(last, TextSample):
        return f"{first.source}:{first.line}" + (f"-{last.line}" if len(group) > 1 else "")
    return first.source + (f" to {last.source.rpartition('/')[2]}" if len(group) > 1 else "")
