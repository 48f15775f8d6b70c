"""Chats about one image or clip, for the samples that come without one. Their texts are model-written."""

from onnxproof.core.case import AudioSample, ChatSample, ImageSample, Message

# By the names in `data/`. A reply that is true of its picture makes the model's scores depend on that.
DESCRIPTIONS = {
    "chelsea": "A close view of a tabby cat with green eyes, a pink nose and long white whiskers, looking ahead.",
    "coffee": "A small cup of espresso on a red saucer, with a metal spoon beside it, on a brown wooden table.",
    "rocket": "A white rocket stands on its launch pad between tall towers, lit by lamps under a dark blue sky.",
    "camera": "A black and white photograph of a man in a dark coat who looks through a camera on a tripod.",
    "astronaut": "A smiling woman in an orange space suit, with a helmet, a flag and a model of a space shuttle.",
    "coins": "Rows of old coins of different sizes lie on a dark cloth, in a black and white photograph.",
    "ihc": "A slice of tissue under a microscope, stained brown and blue, with many small round cells.",
    "retina": "The back of a human eye: an orange disc with thin red blood vessels and one bright spot.",
    "hubble_deep_field": "Many small galaxies and stars of different colours, scattered over the black night sky.",
    "clock_motion": "A blurred round clock on a grey wall, taken while the camera was moving sideways.",
    "brick": "A grey wall of bricks in long rows, with thin lines of mortar between them, seen at an angle.",
    "grass": "A close view of dry grass on the ground, in shades of grey, with blades in every direction.",
    **dict.fromkeys(("speech_0880", "speech_0890"), "Someone reads one sentence of an English novel, in a calm voice."),
    **dict.fromkeys(
        ("speech_0920", "speech_0930"), "It is a short passage from a book, which a person is reading out."
    ),
}
_ANY_REPLY = "It is hard to say much about it, but I will describe what I can make out, one thing at a time."


def chat_about(sample: ImageSample | AudioSample, reply: str = _ANY_REPLY) -> ChatSample:
    if isinstance(sample, ImageSample):
        question = Message("user", (sample.image, "What is in this picture?"))
    else:
        question = Message("user", (sample.audio, "What is in this recording?"))
    return ChatSample(sample.source, (question, Message("assistant", (reply,))))
