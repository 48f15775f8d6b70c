"""The samples that judge a quantised graph, and those that it may be calibrated on."""

import numpy as np
import pytest

from onnxproof.cases.recordings import DATA
from onnxproof.cases.samples import calibration_set, sample_set
from onnxproof.core.signature import Input, Signature
from onnxproof.verifier.rules.agreement import FEWEST_ROWS


def both_sets(task, role):
    signature = Signature(task, (Input("x", "float32", role, ("batch", "length")),), ())
    return sample_set(signature), calibration_set(signature)


@pytest.mark.parametrize(("task", "role"), [("image-classification", "pixels"), ("audio-classification", "waveform")])
def test_a_classifier_gets_enough_distinct_rows_and_no_recording_is_in_both_sets(task, role):
    sets = both_sets(task, role)
    judging, calibration = ({each.source.rpartition("_")[0] for each in samples} for samples in sets)
    assert judging.isdisjoint(calibration)
    for samples in sets:
        arrays = [each.image if role == "pixels" else each.audio.wave for each in samples]
        assert len({array.tobytes() for array in arrays}) == len(samples) >= FEWEST_ROWS
        assert np.stack(arrays).std() > 0.01


def test_a_recogniser_hears_whole_sentences():
    judging, calibration = both_sets("automatic-speech-recognition", "waveform")
    assert len({each.audio.wave.tobytes() for each in judging + calibration}) == 4
    assert all(len(each.audio.wave) > 2.5 * each.audio.rate and abs(each.audio.wave).max() <= 1 for each in judging)


@pytest.mark.parametrize(
    ("task", "forms"),
    [("text-generation", {False}), ("question-answering", {True}), ("text-classification", {False, True})],
)
def test_calibration_texts_have_the_tasks_form_and_share_no_phrase_with_those_that_judge(task, forms):
    def phrases(samples):
        rows = [f"{each.text} {each.pair or ''}".lower().split() for each in samples]
        return {tuple(words[start : start + 4]) for words in rows for start in range(len(words) - 3)}

    judging, calibration = both_sets(task, "tokens")
    assert {each.pair is not None for each in calibration} == forms
    assert phrases(judging).isdisjoint(phrases(calibration))


def test_every_file_is_credited_and_all_are_small():
    credits, files = (DATA / "CREDITS.md").read_text("utf-8"), list(DATA.iterdir())
    names = {"speech_*.wav" if each.suffix == ".wav" else each.name for each in files} - {"CREDITS.md"}
    assert all(f"`{name}`" in credits for name in names)
    assert sum(each.stat().st_size for each in files) < 1_000_000
