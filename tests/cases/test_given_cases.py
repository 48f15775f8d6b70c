from dataclasses import replace

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.cases.build import build_case
from onnxproof.cases.fit import ValueRanges, shapes_case
from onnxproof.cases.given import parse_ranges, parse_shapes
from onnxproof.cases.probes import essential_probes
from onnxproof.cases.samples import vowels
from onnxproof.cli.flags import spread_values
from onnxproof.comparison.distance import Pair, matched_boxes
from onnxproof.core.case import ArraySample, Audio, AudioSample, Case, ImageSample, TextSample
from onnxproof.core.signature import Axis, Decoding, Input, Output, Signature, Vocabulary
from onnxproof.sources.hf.processors import Processors
from onnxproof.verifier.given_cases import GivenCases
from onnxproof.verifier.rules.rule import Conclusion, Doubt, Judgement
from onnxproof.verifier.verdict import Tally

ROWS = ("batch", "length")
AXES = {"batch": Axis("batch", 2), "length": Axis("length", 8, maximum=40)}
TOKENS = (
    Input("input_ids", "int64", "tokens", ROWS, vocabulary=Vocabulary(50)),
    Input("attention_mask", "int64", "mask", ROWS),
)
TEXT = Signature(None, TOKENS, (), AXES)
BOTH = replace(TEXT, inputs=(*TOKENS, Input("pixels", "float32", "pixels", ("batch", 3, 4, 4), -2, 2)))
DECODER = replace(TEXT, decoding=Decoding("input_ids", cached=True, has_encoder=False))


def by_letter(batch):
    mask = np.arange(max(map(len, batch.texts))) < np.array([[len(text)] for text in batch.texts])
    return {"input_ids": mask * 7, "attention_mask": mask * 1}


def test_notation():
    assert parse_shapes(["a:0:[1, 16]", "b:2x3"]) == {"a:0": (1, 16), "b": (2, 3)}
    assert parse_ranges(["[0,1]", "a:0:[-1e3,]"]) == {"": (0, 1), "a:0": (-1000, None)}
    assert parse_ranges({"a": (0, 1)}) == {"a": (0, 1)}


def test_several_values_may_follow_one_flag():
    given = "--input-shapes a:[1, 2] x:1x2 model --val-range=[0,1] b:[2,3] out --seed 1"
    spread = "--input-shapes a:[1,2] --input-shapes x:1x2 model --val-range=[0,1] --val-range b:[2,3] out --seed 1"
    assert spread_values(given.split()) == spread.split()


@pytest.mark.parametrize(
    ("shapes", "ranges", "message"),
    [
        (["[1,2]"], [], "is not a name and whole sizes"),
        (["input_ids:[-1,2]"], [], "of 1 or more"),
        (["input_ids:1x2", "input_ids:1x3"], [], "twice"),
        (["inputids:1x2"], [], "Did you mean input_ids"),
        (["input_ids:[2]"], [], "takes 2 axes"),
        (["input_ids:1x2", "attention_mask:1x3"], [], "a length of 2"),
        (["input_ids:1x41"], [], "at most 40"),
        (["input_ids:999999999x40"], [], "too large"),
        ([], ["[1,0]"], "the lower first"),
        ([], ["[0,nan]"], "finite"),
        ([], ["pixel:[0,1]"], "Did you mean pixels"),
        ([], ["[-1,1]"], r"gives input_ids .* takes \[0, 49\]"),
        ([], ["input_ids:[0.2,0.8]"], "no int64 value"),
        ([], ["attention_mask:[0,0]"], "nothing to compare"),
    ],
)
def test_impossible_shapes_and_ranges(shapes, ranges, message):
    with pytest.raises(OnnxproofError, match=message):
        shapes_case(ValueRanges(BOTH, parse_ranges(ranges)).signature, parse_shapes(shapes), 0)


def test_ranges_bound_every_generated_case():
    ranges = ValueRanges(BOTH, parse_ranges(["[10,20]", "pixels:[0,255]"]))
    cases = [ranges.bound(build_case(ranges.signature, probe, 0)) for probe in essential_probes(BOTH)]
    ids, mask, pixels = (np.concatenate([case.inputs[spec.name].ravel() for case in cases]) for spec in BOTH.inputs)
    assert (set(ids), set(mask)) == (set(range(10, 21)), {0, 1})
    assert 0 <= pixels.min() < 5 and 250 < pixels.max() <= 255


def test_arrays_and_shapes_are_stepped_on_the_cache():
    unnamed = ArraySample("x.npy", {"x": np.ones((1, 20), np.int32)}, positional=True)
    given = GivenCases(DECODER, [unnamed, unnamed], by_letter, 0)
    assert [case.name for case in given.cases] == ["x.npy", "x.npy (2)"]
    assert given.notes == ["Arrays without names were taken as input_ids."]
    assert given.cases[0].steps == shapes_case(DECODER, {"input_ids": (1, 20)}, 0).steps == (9, *[1] * 8, 3)


def test_no_text_is_lost_to_a_fixed_shape_unreported():
    samples = [TextSample("a.txt", line, "x" * 2 * line) for line in (1, 2, 3)]
    given = GivenCases(TEXT.with_fixed({"batch": 2, "length": 5}), samples, by_letter, 0)
    lengths = {case.name: case.inputs["attention_mask"].sum(axis=1).tolist() for case in given.cases}
    assert lengths == {"a.txt:1-2": [2, 4], "a.txt:3": [5, 5]}
    assert [(each.what, each.why) for each in given.untested] == [("the rest of a.txt:3", "texts are cut at 5 tokens")]


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_audio_that_the_processor_cuts_is_reported(rate):
    processors = Processors(None, trust_remote_code=False)
    processors.audio = WhisperFeatureExtractor(chunk_length=1)
    signature = Signature(None, (Input("input_features", "float32", "values", ("batch", 80, 100)),), (), AXES)
    audio = [AudioSample(f"{each}.wav", Audio(vowels(each * rate / 16000).wave, rate)) for each in (0.8, 1.3)]
    given = GivenCases(signature, audio, lambda batch: processors.encode_audio(batch.audio), 0)
    assert [each.what for each in given.untested] == ["the rest of 1.3.wav"]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (ImageSample("a.png", np.zeros((2, 2, 3), np.uint8)), "a.png holds images, and the model takes input_ids"),
        (TextSample("a.txt", 1, "a"), "no tokenizer or processor"),
        (ArraySample("a.npz", dict.fromkeys("abc", np.ones((1, 2))), True), "3 unnamed arrays"),
        (ArraySample("a.npz", {"input_ids": np.full((1, 2), 1e30)}), "do not fit int64"),
        (ArraySample("a.npz", {"input_ids": np.ones((1, 2)), "attention_mask": np.zeros((1, 2))}), "all zeros"),
    ],
)
def test_samples_are_never_skipped(sample, message):
    with pytest.raises(OnnxproofError, match=message):
        GivenCases(TEXT, [sample], lambda batch: None, 0)


@pytest.mark.parametrize(("required", "verdict"), [(set(), "pass"), ({"mine"}, "inconclusive")])
def test_a_users_case_without_evidence_prevents_a_pass(required, verdict):
    tally = Tally(Signature(None, (), ()))
    tally.add(Case("usual", {}), Output("logits"), Judgement())
    tally.add(Case("mine", {}), Output("logits"), Judgement(doubt=Doubt("the original's logits is NaN")))
    assert tally.check([], Conclusion(), [Case("usual", {})], required).verdict == verdict


def test_boxes_are_matched_as_sets():
    boxes = np.array([[[0.2, 0.2, 0.1, 0.1], [0.7, 0.7, 0.2, 0.2], [0.5, 0.5, 0.3, 0.3]]])
    scores = np.eye(3)[None]

    def matched(our_boxes, our_scores):
        return matched_boxes(Pair(our_boxes, boxes), Pair(our_scores, scores))["boxes_matched"]

    assert matched(boxes[:, ::-1] + 1e-4, scores[:, ::-1]) == 3
    assert matched(boxes, scores[:, ::-1]) == 1
    assert matched(boxes + np.array([0.007, 0, 0, 0]), scores) == 2
    assert matched(boxes[:, [0, 0, 0]], scores[:, [0, 0, 0]]) == 1


def test_files_are_read_before_the_model_is_looked_for(tmp_path):
    for run in (onnxproof.export, onnxproof.verify):
        with pytest.raises(OnnxproofError, match=r"absent\.txt does not exist"):
            run(tmp_path / "model", tmp_path / "onnx", inputs=tmp_path / "absent.txt")


def test_a_verification_with_files_shapes_and_ranges(qa_checkpoint, qa_report, tmp_path):
    files = [tmp_path / "qa.csv", tmp_path / "ids.npz"]
    files[0].write_text(f"question;context\nwhy?;because\nhow?;{'so ' * 100}\n")
    np.savez(files[1], input_ids=np.array([[5, 6, 7]]))
    options = {"input_shapes": {"input_ids": [3, 11]}, "val_range": {"input_ids": (5, 30)}}
    report = onnxproof.verify(qa_checkpoint, qa_report.folder, inputs=files, budget=0, **options)
    shapes = {case.name: case.shapes["input_ids"] for case in report.cases if case.status == "agreed"}
    assert report and [shapes[name] for name in ("qa.csv:2-3", "ids.npz", "input_shapes")] == [
        (2, 128),
        (1, 3),
        (3, 11),
    ]
    assert {"the rest of qa.csv:3", "generated input_ids outside [5, 30]"} <= {each.what for each in report.untested}
    assert "The texts of qa.csv are those under question and context." in report.notes
    assert (report.options["inputs"], report.options["val_range"]) == (list(map(str, files)), {"input_ids": [5, 30]})
