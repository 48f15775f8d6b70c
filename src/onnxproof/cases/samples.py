"""Groups samples into the rows of cases. The built-in ones have the structure that noise lacks.

Their texts are model-written. Quantised graphs get real photographs and speech; float ones need only drawn ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, groupby, islice

import numpy as np

from onnxproof.cases.chats import DESCRIPTIONS, chat_about
from onnxproof.cases.recordings import DATA, photographs, speech
from onnxproof.core.case import Array, Audio, AudioSample, ChatSample, ImageSample, RawBatch, RawSample, TextSample
from onnxproof.core.graph_names import DECODER_TOKENS
from onnxproof.core.signature import Media, Signature

KINDS = {TextSample: "text", ImageSample: "images", AudioSample: "audio", ChatSample: "chats"}
# Padding audio with silence would change what the model hears.
_MOST_ROWS = {"text": 8, "images": 4, "audio": 1, "chats": 1}
_MOST_PADDED_CHARACTERS = 4000
_RATE = 16_000
_KIND_OF_ROLE = {"tokens": "text", "pixels": "images", "waveform": "audio", "values": "audio"}
_SOURCE = "built_in"
_TEXTS = """\
The bakery on the corner sells the best rye bread that I have ever tasted.
I waited forty minutes for a bowl of cold soup, and nobody apologised.
Maria Okafor moved from Lagos to Toronto in the spring to work for a shipping company.
Water expands when it freezes, which is why pipes burst in a hard winter.
What time does the last ferry leave for the island on Sundays?
The film is slow, muddled and at least half an hour too long.
Please restart the router, wait for the green light, and then try to log in again.
The home side scored twice in the last ten minutes and won the cup.
Shares of the carmaker fell by six percent after it cut its forecast for the year.
She opened the letter, read it twice, and put it quietly into the fire.
A warm, funny and generous book that I was sorry to finish.
The patient reported a mild headache and a dry cough, but no fever.
Heat the oil in a wide pan, add the onions, and stir until they are soft.
My order arrived broken, and the replacement was the wrong colour.
The council voted on Tuesday to close the old bridge to cars and lorries.
To sort a list in place, call its sort method; to get a copy, use the sorted function.
Thank you so much for your help yesterday, it made all the difference!
The river rises in the mountains of the north and reaches the sea near the capital.
Either party may end this agreement by giving thirty days of notice in writing.
The battery barely lasts a morning, and the screen scratches if you look at it.
Astronomers have found a small rocky planet that circles its star every nine days.
We walked along the beach until the sun went down and the children fell asleep.
How do I change the address on my account without losing my old invoices?
The orchestra played beautifully, and the audience stood and cheered for minutes.
Heavy rain and strong winds are expected across the west of the country tonight.
In the twelfth century the town grew rich on wool, salt and the tolls of its harbour.
Honestly, this is the worst hotel we have stayed in: dirty, noisy and overpriced.
If a train travels 120 kilometres in two hours, its average speed is 60 kilometres an hour.
Dr. Chen of the University of Melbourne will speak in Berlin on the third of May.
The new keyboard is light, quiet and a real pleasure to type on.
Bees find their way home by the angle of the sun and the shape of the land.
He said that he would call back after lunch, but the phone never rang.
""".splitlines()
_QUESTIONS = """\
Who repaired the clock?|The tower clock stood still for years, until Anna Weiss repaired it in 1998.
When does the museum open?|The museum opens at ten in the morning and is closed on Mondays.
Where were the coins found?|A farmer found the coins in a field near York while he was mending a fence.
How long is the tunnel?|The tunnel, which took six years to build, is eleven kilometres long.
Why was the match cancelled?|The match was cancelled because the pitch was flooded after a night of rain.
What do pandas eat?|Pandas live in mountain forests and eat bamboo for most of the day.
How much is a ticket?|A ticket costs twelve euros, and children under six travel free.
What is the boat made of?|Their boat is made of oak and has a single red sail.
""".splitlines()
_JUDGING_VIEWS = {"chelsea": 4, "coffee": 4, "rocket": 4, "camera": 4}
_CALIBRATION_VIEWS = {
    "astronaut": 6,
    "coins": 2,
    "ihc": 2,
    "retina": 2,
    "hubble_deep_field": 1,
    "clock_motion": 1,
    "brick": 1,
    "grass": 1,
}
_JUDGING_CLIPS, _CALIBRATION_CLIPS = ("speech_0880", "speech_0890"), ("speech_0920", "speech_0930")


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
    first = group[0]
    if isinstance(first, ChatSample) or (signature.media and not isinstance(first, TextSample)):
        return RawBatch(first.source, chat=first if isinstance(first, ChatSample) else chat_about(first))
    texts = [each for each in group if isinstance(each, TextSample)]
    batch = RawBatch(
        _name(group),
        tuple(each.text for each in texts),
        tuple(each.pair for each in texts if each.pair is not None),
        tuple(each.image for each in group if isinstance(each, ImageSample)),
        tuple(each.audio for each in group if isinstance(each, AudioSample)),
    )
    if signature.media or len(kinds_taken(signature)) == 1:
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
    if signature.media and not isinstance(group[0], TextSample):  # one image may be many tiles
        return False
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


def kinds_taken(signature: Signature) -> set[str]:
    """Which of text, images and audio a model takes."""
    roles = {spec.role for spec in signature.inputs if spec.name != DECODER_TOKENS}
    media = {signature.media.noun} if signature.media else set()
    return {kind for role, kind in _KIND_OF_ROLE.items() if role in roles} | media


def built_in_batches() -> tuple[RawBatch, ...]:
    """The samples that every verification runs through the model's processor."""
    texts = (
        "The night train from Lisbon was two hours late, but the dining car made up for it.",
        "Terrible!",
        "Größe 42½ costs €19.99 in Zürich; 東京では売っていません。",
    )
    questions = ("Where does the river end?", "Is it raining?")
    contexts = ("The river rises in the hills and ends in a salt marsh by the sea.", "The streets are dry.")
    mixed = RawBatch("real_sample", texts, images=(landscape(),), audio=(vowels(),))
    return mixed, RawBatch("real_text_pairs", questions, text_pairs=contexts)


def built_in_chats(media: Media) -> tuple[RawBatch, ...]:
    """The same for a multimodal model. A narrow picture is cut into tiles as any other is, and into few."""
    if media.kind == "audio":
        return (RawBatch("real_chat", chat=chat_about(AudioSample("real_chat", vowels()))),)
    return (RawBatch("real_chat", chat=chat_about(ImageSample("real_chat", landscape(90, 380)))),)


def landscape(height: int = 240, width: int = 272) -> Array:
    """A sky with a sun, a ridge, a striped field and a house: gradients, edges, texture and saturated patches."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    image = np.stack([0.3 + 0.5 * y, 0.5 + 0.4 * y, np.full_like(y, 0.95)], axis=-1)
    image[(x - 0.78) ** 2 + (y - 0.2) ** 2 < 0.008] = (1, 1, 0.85)
    image[y > 0.5 + 0.08 * np.sin(9 * x) + 0.03 * np.sin(31 * x)] = (0.3, 0.32, 0.38)
    field = y > 0.68
    image[field] = np.outer(0.7 + 0.3 * np.sin(40 * (x - 0.5) / (y + 0.01))[field], (0.35, 0.6, 0.15))
    image[(abs(x - 0.3) < 0.12) & (abs(y - 0.7) < 0.1)] = (1, 1, 1)
    image[(y < 0.6) & (y > 0.45 + abs(x - 0.3))] = (0.7, 0.1, 0.05)
    image[(abs(x - 0.3) < 0.025) & (abs(y - 0.75) < 0.05)] = 0
    grain = np.random.default_rng(0).normal(0, 0.01, image.shape)
    return np.asarray(np.clip(image + grain, 0, 1) * 255, np.uint8)


def vowels(seconds: float = 1.5) -> Audio:
    """A voice with falling pitch that glides through three vowels, with pauses between them."""
    time = np.arange(int(seconds * _RATE)) / _RATE
    pitch = 150 - 25 * time
    phase = 2 * np.pi * np.cumsum(pitch) / _RATE
    moments = (0, seconds / 2, seconds)
    formants = [np.interp(time, moments, track) for track in ((730, 270, 300), (1090, 2290, 870))]
    wave = np.zeros_like(time)
    for harmonic in range(1, 25):
        wave += np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - each) / 90) ** 2) for each in formants)
    wave *= np.sin(3 * np.pi * time / seconds) ** 2
    wave += np.random.default_rng(0).normal(0, 0.003, time.shape)
    return Audio((0.8 * wave / np.abs(wave).max()).astype(np.float32), _RATE)


def sample_set(signature: Signature) -> list[RawSample]:
    """The samples that judge a quantised graph when the user gives none, of the model's main kind of input."""
    texts: list[RawSample] = [TextSample(f"{_SOURCE}_texts", line, text) for line, text in enumerate(_TEXTS, 1)]
    if signature.media:
        return [*_chats(signature.media, dict.fromkeys(_JUDGING_VIEWS, 1), _JUDGING_CLIPS), *texts[:16]]
    if recorded := _recorded(signature, _JUDGING_VIEWS, _JUDGING_CLIPS):
        return recorded
    if signature.task == "question-answering":
        return [TextSample(f"{_SOURCE}_questions", line, *text.split("|")) for line, text in enumerate(_QUESTIONS, 1)]
    return texts


def calibration_set(signature: Signature) -> list[RawSample]:
    """The samples that a quantiser may learn from. They share no photograph, clip or text with `sample_set`."""
    if not signature.media and (recorded := _recorded(signature, _CALIBRATION_VIEWS, _CALIBRATION_CLIPS)):
        return recorded
    passages = dict(enumerate((DATA / "passages.txt").read_text("utf-8").strip().split("\n%\n"), 1))
    pairs: list[RawSample] = []
    chats = _chats(signature.media, dict.fromkeys(_CALIBRATION_VIEWS, 1), _CALIBRATION_CLIPS) if signature.media else []
    # A classifier may be a reranker, which its signature does not tell, so it gets both forms.
    if signature.task in ("question-answering", "text-classification"):
        for line in (DATA / "questions.txt").read_text("utf-8").splitlines():
            number, question = line.split("|")
            pairs.append(TextSample(f"{_SOURCE}_pairs", int(number), question, passages.pop(int(number))))
    if signature.task == "question-answering":
        return pairs
    return [*chats, *(TextSample(f"{_SOURCE}_passages", number, text) for number, text in passages.items()), *pairs]


def _chats(media: Media, views: Mapping[str, int], clips: Sequence[str]) -> list[ChatSample]:
    if media.kind == "audio":
        pairs = zip(speech(clips, in_pieces=False), clips, strict=True)
        return [chat_about(clip, DESCRIPTIONS[name]) for clip, name in pairs]
    named = zip(photographs(views), views, strict=True)
    return [replace(chat_about(photograph, DESCRIPTIONS[name]), untiled=True) for photograph, name in named]


def _recorded(signature: Signature, views: Mapping[str, int], clips: Sequence[str]) -> list[RawSample]:
    kinds = kinds_taken(signature)
    if "images" in kinds:
        return list(photographs(views))
    # Other tasks may give one row for a whole clip, and two rows decide nothing.
    return list(speech(clips, in_pieces=signature.task != "automatic-speech-recognition")) if "audio" in kinds else []
