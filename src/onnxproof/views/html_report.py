"""A report as one page that needs no network and no scripts."""

from collections import Counter

from onnxproof.core.report import Report
from onnxproof.views import facts, variants
from onnxproof.views.case_chart import case_chart
from onnxproof.views.depth_chart import depth_chart
from onnxproof.views.pages import render_page
from onnxproof.views.summary import output_rows


def html_text(report: Report) -> str:
    return render_page(
        "report.html",
        report=report,
        facts=facts,
        variants=variants,
        statuses=Counter(case.status for case in report.cases),
        outputs=output_rows(report),
        cases=case_chart(report),
        depth=depth_chart(report),
    )
