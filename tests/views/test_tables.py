"""The metric that decided each check, and the count of cases that agree."""

import math

import pytest
from support.sample_reports import case, check, measurement, pooled, quantised

from onnxproof.views.facts import output_rows, overview_rows

FINE = case("fine", measurement(0.5), measurement(0.1, "hidden"))


def failed(kind, *cases, **finding):
    return check("fail", findings=[{"kind": kind, "message": "Wrong.", **finding}], cases=[FINE, *cases])


def overview(result, *titles):
    return tuple(overview_rows([result])[0].cells[title] for title in titles)


def counts(result):
    return {row.cells["Output"]: (row.cells["Cases that agree"], row.failed) for row in output_rows(result)}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (check(cases=[FINE]), ("error", "5e-06", "1e-05")),
        (quantised(top1=0.96), ("top-1", "0.96", "0.95")),
        (quantised(kl=0.04), ("KL", "0.04", "0.05")),
        (quantised(top1=1, kl=0), ("error", "0.03", "0.3")),
        (quantised(agreement=[pooled("cosine", 0.99991, 0.9999)]), ("cosine", "0.99991", "0.9999")),
        (quantised(top1=0.8), ("top-1", "0.8", "0.95")),
        (quantised(kl=0.3), ("KL", "0.3", "0.05")),
        (quantised(kl=math.nan), ("KL", "nan", "0.05")),
        (quantised(top1=0.9499999), ("top-1", "0.9499999", "0.95")),
        (failed("tolerance", case("a", measurement(1.001)), output="logits"), ("error", "1.001e-05", "1e-05")),
        (
            failed("output_mismatch", case("a", measurement(2, "ids") | {"rule": "exact", "error": 3, "limit": 0})),
            ("unequal values", "3", "0"),
        ),
        (failed("crash", case("a", status="crashed"), case("b", measurement(9))), ("crash", "-", "-")),
        (failed("not_finite", case("a", measurement(2) | {"error": None})), ("not finite", "-", "-")),
        (failed("output_mismatch", output="logits"), ("output mismatch", "-", "-")),
        (failed("invalid_graph"), ("invalid graph", "-", "-")),
        (check("inconclusive", cases=[FINE]), ("too little evidence", "-", "-")),
        (check("inconclusive", cases=[FINE], obstacle="memory"), ("memory limit", "-", "-")),
        (check("inconclusive", agreement=[pooled("top1", 0.9, 0.95)]), ("top-1", "0.9", "0.95")),
        (check("unverified"), ("-", "-", "-")),
    ],
)
def test_the_metric_that_decided(result, expected):
    assert overview(result, "Decided by", "Value", "Limit") == expected


def test_the_rule_is_the_one_that_gave_the_limits():
    by_user = check(cases=[case("a", measurement(0.5) | {"rule": "user"})])
    rules = [overview(each, "Rule")[0] for each in (check(precision="fp16", cases=[FINE]), quantised(), by_user)]
    assert rules == ["fp16 noise", "agreement", "atol, rtol"]


@pytest.mark.parametrize("status", ["crashed", "differed"])
def test_a_case_that_broke_without_a_measurement_counts_against_every_output(status):
    result = failed("crash", case("broken", status=status), case("refused", status="rejected"))
    assert counts(result) == {"logits": ("1/2", True), "hidden": ("1/2", True)}
    assert overview(result, "Cases that agree") == ("1/2",)


def test_a_wrong_shape_counts_against_its_own_output():
    wrong = case("long", measurement(0.1, "hidden"), status="differed")
    result = failed("shape", wrong, output="logits", case="long", cases=["long"])
    assert counts(result) == {"logits": ("1/2", True), "hidden": ("2/2", False)}
    never_measured = failed("shape", wrong, output="boxes", case="long", cases=["long"])
    assert counts(never_measured)["boxes"] == ("0/1", True)


@pytest.mark.parametrize(("top1", "expected"), [(0.99, ("2/2", False)), (0.8, ("2 pooled", True))])
def test_under_the_agreement_rule_only_samples_count(top1, expected):
    assert counts(quantised(top1)) == {"logits": expected}
    assert overview(quantised(top1), "Cases that agree") == expected[:1]
