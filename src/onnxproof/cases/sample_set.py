"""Default samples for judging a quantised graph. The texts are model-written, and the rest synthetic."""

from collections.abc import Iterator

import numpy as np

from onnxproof.cases.batching import kinds_taken
from onnxproof.cases.built_in import landscape, vowels
from onnxproof.core.samples import AudioSample, ImageSample, RawSample, TextSample
from onnxproof.core.signature import Signature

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
_COUNT = 8


def sample_set(signature: Signature) -> list[RawSample]:
    """Of the model's main kind of input."""
    kinds = kinds_taken(signature)
    if "images" in kinds:
        return list(_images())
    if "audio" in kinds:
        return [AudioSample(f"{_SOURCE}_audio_{index}", vowels(1 + index / 4)) for index in range(_COUNT)]
    if signature.task == "question-answering":
        return [TextSample(f"{_SOURCE}_questions", line, *text.split("|")) for line, text in enumerate(_QUESTIONS, 1)]
    return [TextSample(f"{_SOURCE}_texts", line, text) for line, text in enumerate(_TEXTS, 1)]


def is_synthetic(signature: Signature) -> bool:
    return not kinds_taken(signature).isdisjoint({"images", "audio"})


def _images() -> Iterator[ImageSample]:
    """Parts of one landscape, every other one mirrored."""
    whole = landscape(480, 544)
    for index in range(_COUNT):
        top, left = 80 * (index % 4), 38 * index
        part = whole[top : top + 240, left : left + 272][:, :: -1 if index % 2 else 1]
        yield ImageSample(f"{_SOURCE}_image_{index}", np.ascontiguousarray(part))
