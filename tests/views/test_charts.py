import math

import pytest
from support.sample_reports import CULPRIT, case, check, diagnosed_failure, measurement, quantised

from onnxproof.views.html_report import LogScale, case_chart, depth_chart


@pytest.mark.parametrize("values", [[0.1, 10], [1e-9, 0.5, 3e4], [5e-324, 1e308], [1, 0, math.inf]])
def test_a_scale_holds_its_values_and_has_few_ticks(values):
    scale = LogScale.around(values)
    places = [scale.percent(value) for value in sorted(values)]
    assert places == sorted(set(places))
    assert places[0] >= 0
    assert places[-1] <= 100
    assert 0 in scale.ticks()
    assert 2 <= len(scale.ticks()) <= 6


def test_cases_come_worst_first_and_lie_on_their_side_of_the_limit():
    cases = [
        case("rejected", status="rejected"),
        case("equal", measurement(0)),
        case("close", measurement(0.01), measurement(0.99, "hidden")),
        case("beyond", measurement(0.01), measurement(1.02, "hidden")),
        case("nan", measurement(2) | {"error": None}),
        case("crash", status="crashed"),
    ]
    chart = case_chart(check("fail", cases=cases))
    assert [(row.case.name, row.figure.removesuffix("\N{MULTIPLICATION SIGN}")) for row in chart.rows] == [
        ("nan", "differed"),
        ("crash", "crashed"),
        ("beyond", "1.02"),
        ("close", "0.99"),
        ("equal", "0"),
        ("rejected", "rejected"),
    ]
    assert all((mark.x < chart.limit_x) == mark.measurement.agrees for row in chart.rows for mark in row.marks)


def test_cases_whose_values_were_not_compared_come_last_and_do_not_read_as_agreeing():
    assert [row.figure for row in case_chart(quantised()).rows] == ["0.1\N{MULTIPLICATION SIGN}"] * 2 + [
        "shapes only"
    ] * 3
    assert [row.figure for row in case_chart(quantised(top1=0.5)).rows[:2]] == ["pooled"] * 2


def test_the_legend_names_only_what_varies_and_stays_short():
    chart = case_chart(diagnosed_failure(outputs="abcd", runtimes=("onnxruntime", "openvino")).checks[0])
    assert list(chart.legend)[:2] == ["a · onnxruntime", "a · openvino"]
    assert list(chart.legend)[5:] == ["3 more"]


def test_the_culprit_is_the_first_finding_s_module():
    chart = depth_chart(diagnosed_failure().checks[0])
    assert chart.culprit.module.module == CULPRIT
    assert [point for point in chart.points if point.beyond_limit] == [chart.culprit]
    assert chart.culprit.y == min(point.y for point in chart.points)


def test_unmeasured_modules_leave_gaps_and_nothing_is_blamed():
    chart = depth_chart(check(depth=[{"module": "a", "error": 0}, {"module": "b"}, {"module": "c", "error": math.inf}]))
    assert (chart.error_path, chart.limit_path, chart.culprit) == ("M0.00 100H33.33M66.67 0H100.00", "", None)
