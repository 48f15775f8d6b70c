"""The rule for quantised graphs, on outputs that are made up to lie on either side of its limits."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnxproof.comparison.distance import Pair, distance
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.options import AgreementLimits
from onnxproof.core.signature import Output, Signature
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.rules.agreement import AgreementRule
from onnxproof.verifier.rules.rule import Observation
from onnxproof.verifier.verdict import Tally
from onnxproof.views.facts import agreement_lines


def judged(name, actual, desired, synthetic=False, **limits):
    """`actual` and `desired` are lists of steps."""
    actual, desired = (Spooled(tuple({name: step.astype(np.float32)} for step in each)) for each in (actual, desired))
    reference = SimpleNamespace(signature=Signature(None, (), (Output(name),), {}), result=lambda case: desired)
    rule = AgreementRule.of("int8", AgreementLimits(**limits), ["sample"], synthetic=synthetic)
    case, output, tally = Case("sample", {}), Output(name), Tally(reference.signature)
    tally.add(
        case, output, Judge(rule, reference, Tolerances()).judge(case, output, "model.onnx", "onnxruntime", actual)
    )
    conclusion = rule.conclude(tally.judged)
    return tally.check([*tally.findings(), *conclusion.findings], conclusion, [case], set())


@pytest.mark.parametrize(
    ("factor", "options", "verdict"),
    [
        (1.2, {"synthetic": True}, "pass"),
        (1.4, {"synthetic": True}, "inconclusive"),
        (1.7, {"synthetic": True}, "fail"),
        (1.4, {}, "fail"),
        (1.4, {"synthetic": True, "max_error": 0.3}, "fail"),
    ],
)
def test_synthetic_samples_do_not_decide_a_near_miss_of_a_default_limit(factor, options, verdict):
    states = np.random.default_rng(0).normal(size=(8, 16))
    outcome = judged("last_hidden_state", [factor * states], [states], **options)
    assert outcome.verdict == verdict
    assert ("--inputs" in outcome.reason) == (verdict == "inconclusive")


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({"synthetic": True}, "inconclusive"), ({}, "fail"), ({"synthetic": True, "min_top1": 0.5}, "fail")],
)
def test_the_top_choice_of_an_undecided_model_fails_only_on_real_samples_or_on_request(options, verdict):
    desired, actual = np.full((2, 8, 1000), 5.0)
    desired[:, 0] = actual[:, 1] = 6
    assert judged("logits", [actual], [desired], **options).verdict == verdict


def test_a_broken_cache_is_not_hidden_by_a_long_prompt():
    prompt, steps = np.split(np.random.default_rng(0).normal(5, 1, (1, 1008, 50)), [1000], axis=1)
    outcome = judged("logits", [prompt, steps[..., ::-1]], [prompt, steps])
    assert [each.route for each in outcome.findings] == ["model.onnx, on the cache"]


def test_a_damaged_encoder_is_not_hidden_by_many_texts():
    rule, output = AgreementRule.of("int8", AgreementLimits(), ["chat", "texts"], synthetic=False), Output("logits")
    signature = SimpleNamespace(kind_of=lambda _: "scores", has_media=lambda case: case.name == "chat")
    scores, judgements = np.random.default_rng(0).normal(50, 1, (1000, 50)), []
    for name, pair in (("chat", Pair(scores[:10, ::-1], scores[:10])), ("texts", Pair(scores, scores))):
        seen = Observation(Case(name, {}), output, "model.onnx", "onnxruntime", Spooled(()), [pair])
        judgement = rule.judge_floats(seen, distance([pair]), SimpleNamespace(signature=signature), ())
        judgements.append((seen.case, output, judgement))
    assert [each.route for each in rule.conclude(judgements).findings] == ["model.onnx, with images or audio"]


def test_a_miss_on_too_few_cached_steps_is_no_pass():
    prompt, steps = np.split(np.random.default_rng(0).normal(5, 1, (1, 1002, 50)), [1000], axis=1)
    assert judged("logits", [prompt, steps[..., ::-1]], [prompt, steps]).verdict == "inconclusive"


def test_each_figure_is_shown_with_the_right_side_of_its_limit():
    scores = np.random.default_rng(0).normal(size=(4, 5))
    assert agreement_lines(judged("logits", [scores], [scores])) == [
        "logits, 4 rows: top-1 1 (at least 0.95), KL 0 (at most 0.05), error 0 (at most 0.3)"
    ]


def test_lost_neighbours_are_shown_beside_the_cosine_and_decide_nothing():
    desired, unrelated = 10 + np.random.default_rng(0).normal(size=(2, 32, 64))
    same, lost = (judged("sentence_embedding", [each], [desired]) for each in (desired, unrelated))
    assert agreement_lines(same) == [
        "sentence_embedding, 32 rows: cosine 1 (at least 0.95), 100% of the 5 nearest neighbours kept among 32 samples"
    ]
    assert lost.verdict == "pass"
    assert lost.neighbours[0].share < 0.3
    assert not judged("logits", [desired], [desired]).neighbours
