"""Rows of tied scores may come in any order, and no other rows may."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.onnx_graphs import save_graph

import onnxproof
from onnxproof.comparison.ties import find_ties
from onnxproof.core.text import silent
from onnxproof.sources.pytorch.ties import OtherTies
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

QUERIES = 12


class Best(torch.nn.Module):
    def __init__(self, stable=False):
        super().__init__()
        self.stable = stable

    def forward(self, x):
        scores = x[..., 0].clamp(max=0.25)
        best, rows = scores.sort(dim=1, descending=True, stable=True) if self.stable else scores.topk(10, dim=1)
        chosen = x.gather(1, rows[:, :10, None].expand(-1, -1, 4))
        return {"scores": best[:, :10], "boxes": chosen, "sizes": chosen[..., 1].exp()}


def best_graph(path, boxes="last_first", sizes="last_first", change="Identity(picked)"):
    """Each output takes its rows in one of several orders: among ties, the first or the last first; or unsorted."""
    text = f"""g (float[n, {QUERIES}, 4] x) => (float[n, 10] scores, float[n, 10, 4] boxes, float[n, 10] sizes) {{
        raw = Gather<axis = 2>(x, zero)
        capped = Min(raw, top)
        scores, first_first = TopK<axis = 1>(capped, k)
        reversed = Gather<axis = 1>(capped, backwards)
        same, places = TopK<axis = 1>(reversed, k)
        last_first = Gather(backwards, places)
        misordered = Gather<axis = 1>(first_first, swap)
        rows = Unsqueeze({boxes}, last)
        picked = GatherND<batch_dims = 1>(x, rows)
        boxes = {change}
        second = Gather<axis = 2>(x, one)
        taken = GatherElements<axis = 1>(second, {sizes})
        sizes = Exp(taken)
    }}"""
    orders = {"backwards": np.arange(QUERIES)[::-1], "swap": [*range(8), 9, 8]}
    return save_graph(path, text, {"zero": 0, "one": 1, "top": 0.25, "k": [10], "last": [2], "more": 1.001} | orders)


def verified(model, path, **options):
    sample = torch.linspace(-1, 1, 2 * QUERIES * 4)[torch.randperm(96, generator=torch.Generator().manual_seed(0))]
    return onnxproof.verify(model, path, inputs=sample.reshape(2, QUERIES, 4), diagnose=False, budget=1, **options)


def test_tied_rows_pass_with_a_note_and_so_do_their_saved_cases(tmp_path):
    report = verified(Best(), best_graph(tmp_path / "model.onnx"), save_cases=tmp_path / "cases")
    for each in (report, replay_cases(tmp_path / "cases", None, CheckOptions(), silent)):
        assert each.verdict == "pass", each.reason
        assert any("tied" in note for note in each.notes)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (Best(), {"sizes": "first_first"}),
        (Best(), {"boxes": "misordered", "sizes": "misordered"}),
        (Best(), {"change": "Mul(picked, more)"}),
        (Best(stable=True), {}),
    ],
    ids=["two_orders", "untied_rows", "changed_rows", "promised_order"],
)
def test_ties_excuse_nothing_else(tmp_path, model, fault):
    assert verified(model, best_graph(tmp_path / "model.onnx", **fault)).verdict == "fail"


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=9), st.integers(2, 9), st.booleans())
def test_the_groups_are_the_equal_scores_even_where_no_output_holds_those(values, count, largest):
    scores, count = torch.tensor([values], dtype=torch.float32), min(count, len(values))
    best, usual = scores.topk(count, largest=largest)
    with OtherTies():
        same, other = scores.topk(count, largest=largest)
    assert torch.equal(same, best)
    ties = find_ties({"rows": usual.numpy()}, {"rows": other.numpy()}, 1e-6)
    equals = {tuple(np.flatnonzero(best[0] == each)): values.count(each) for each in best[0].tolist()}
    assert set(ties.groups if ties else ()) == {rows for rows, total in equals.items() if 1 < total == len(rows)}
    assert bool(ties and (ties.open_groups or ties.moved)) == any(total > len(rows) for rows, total in equals.items())
