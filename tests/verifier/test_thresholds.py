"""Values that a graph compares its inputs with get cases on both sides, and on them."""

import numpy as np
import onnx
from onnx import helper
from support.onnx_graphs import matrices, save_graph

import onnxproof

ML = '"" : 17, "ai.onnx.ml" : 3'
FEATURES = 6


def verified(tmp_path, original, candidate, **options):
    paths = (save(tmp_path / name) for save, name in ((original, "a.onnx"), (candidate, "b.onnx")))
    return onnxproof.verify(*paths, **{"diagnose": False, "budget": 100} | options)


def graph(body, rows="n", kind="float", **weights):
    text = f"g ({kind}[{rows}, {FEATURES}] x) => (float[{rows}, ?] y) {{ {body} }}"
    return lambda path: save_graph(path, text, weights, ML)


def step(value, operator="Greater", first="v = Identity(x)", **others):
    return graph(f"{first} c = {operator}(v, t) y = Cast<to = 1>(c)", t=value, **others)


def forest(change=None, scaler=None, rows="n"):
    """Five full trees of depth 6, whose features lie between -2000 and 2000. `scaler` is folded in, or a node."""
    generator, nodes, leaves = np.random.default_rng(0), [], []
    for tree in range(5):
        boxes = {0: np.tile([-2000.0, 2000.0], (FEATURES, 1))}
        for node in range(127):
            if node >= 63:
                nodes.append([tree, node, 0, "LEAF", 0.0, 0, 0])
                leaves.append([tree, node, 0, generator.normal()])
                continue
            feature = int(generator.integers(FEATURES))
            value = float(np.float32(np.interp(generator.uniform(0.3, 0.7), [0, 1], boxes[node][feature])))
            nodes.append([tree, node, feature, "BRANCH_LEQ", value, 2 * node + 1, 2 * node + 2])
            for side in (0, 1):
                boxes[2 * node + 1 + side] = boxes[node].copy()
                boxes[2 * node + 1 + side][feature, 1 - side] = value
    if change:
        change(nodes[3 * 127 + 50])
    for node in nodes if scaler == "node" else ():
        node[4] = (node[4] - 70) * float(np.float32(0.003))
    columns = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    settings = {f"nodes_{each}": [node[at] for node in nodes] for at, each in enumerate(columns)}
    columns = ["treeids", "nodeids", "ids", "weights"]
    settings |= {f"target_{each}": [leaf[at] for leaf in leaves] for at, each in enumerate(columns)}

    def save(path):
        first = "ai.onnx.ml.Scaler<offset = [70.0], scale = [0.003]>" if scaler == "node" else "Identity"
        model = onnx.load(graph(f"v = {first}(x)", rows)(path))
        trees = helper.make_node("TreeEnsembleRegressor", ["v"], ["y"], domain="ai.onnx.ml", n_targets=1, **settings)
        model.graph.node.append(trees)
        onnx.save(model, path)
        return path

    return save


def stump(value):
    """With the operator that replaces the older two."""
    body = f"""y = ai.onnx.ml.TreeEnsemble<n_targets = 1, tree_roots = [0], nodes_featureids = [5],
        nodes_modes = uint8[1] {{0}}, nodes_splits = float[1] {{{value}}},
        nodes_trueleafs = [1], nodes_falseleafs = [1], nodes_truenodeids = [0], nodes_falsenodeids = [1],
        leaf_targetids = [0, 0], leaf_weights = float[2] {{1, 2}}>(x)"""
    text = f"g (float[n, {FEATURES}] x) => (float[n, 1] y) {{ {body} }}"
    return lambda path: save_graph(path, text, opsets='"" : 17, "ai.onnx.ml" : 5')


def moved(node):
    node[4] *= 1.001


def strict(node):
    node[3] = "BRANCH_LT"


def both_columns(second):
    body = """a = Gather<axis = 1>(x, one) b = Gather<axis = 1>(x, two) c = Greater(a, s) d = Less(b, t) e = And(c, d)
        y = Where(e, low, a)"""
    return graph(body, one=[1], two=[2], s=40.0, t=second, low=-1.0)


SCALED = {"first": "w = Sub(x, mean) v = Div(w, spread)", "mean": 300.0, "spread": 7.0}
WEIGHTS = matrices(w=(FEATURES, 4))
PRODUCT = graph("y = MatMul(x, w)", **WEIGHTS)
CLIPPED = graph("v = Clip(x, , top) y = MatMul(v, w)", top=5e4, **WEIGHTS)
FAULTS = {
    "deep_in_a_forest": (forest(), forest(moved)),
    "deep_in_a_scaled_forest": (forest(scaler="node"), forest(moved, scaler="node")),
    "mode_of_one_split": (forest(), forest(strict)),
    "clip_added": (PRODUCT, CLIPPED),
    "clip_dropped": (CLIPPED, PRODUCT),
    "clip_of_a_result": (PRODUCT, graph("v = MatMul(x, w) y = Min(v, top)", top=300.0, **WEIGHTS)),
    "scaled": (step(20.0, **SCALED), step(20.1, **SCALED)),
    "or_equal": (step(0.3), step(0.3, "GreaterOrEqual")),
    "one_value": (graph("y = Neg(x)"), graph("c = Equal(x, t) v = Neg(x) y = Where(c, x, v)", t=-999.0)),
    "only_together": (both_columns(-60.0), both_columns(-61.0)),
    "integers": tuple(step(value, first="v = Cast<to = 1>(x)", kind="int64") for value in (64.5, 65.5)),
}
SOUND = {
    "forest": (forest(), forest()),
    "scaler_folded_in": (forest(scaler="node"), forest()),
    "scaler_taken_out": (forest(), forest(scaler="node")),
    "folded_comparison": (step(20.0, **SCALED), step(440.0)),
    "reciprocal": (step(0.1, first="v = Div(x, k)", k=3.0), step(0.1, first="v = Mul(x, k)", k=1 / 3)),
    "behind_a_logarithm": (step(np.log(7.0), first="v = Log(x)"), step(7.0)),
    "next_float": (step(0.3), step(np.nextafter(np.float32(0.3), np.float32(1)), "GreaterOrEqual")),
    "clip_by_parts": (CLIPPED, graph("c = Less(x, t) v = Where(c, x, t) y = MatMul(v, w)", t=5e4, **WEIGHTS)),
}


def side_by_side(pairs, side):
    """One graph that holds them all, each with an input and an output of its own, since every run starts processes."""

    def save(path):
        parts = [onnx.compose.add_prefix(onnx.load(pair[side](path)), f"{name}/") for name, pair in pairs.items()]
        for part in parts[1:]:
            parts[0].graph.MergeFrom(part.graph)
        onnx.save(parts[0], path)
        return path

    return save


def test_changed_thresholds_fail(tmp_path):
    report = verified(tmp_path, side_by_side(FAULTS, 0), side_by_side(FAULTS, 1))
    assert {(each.kind, each.output) for each in report.findings} == {("tolerance", f"{name}/y") for name in FAULTS}
    assert report.cases[0].status == "agreed"


def test_the_same_thresholds_in_other_forms_pass(tmp_path):
    report = verified(tmp_path, side_by_side(SOUND, 0), side_by_side(SOUND, 1))
    assert report.verdict == "pass", report.reason
    agreed = {case.name for case in report.cases if case.status == "agreed"}
    assert {"around_tree_splits", "on_tree_splits", "around_thresholds_up_to_1e+06"} <= agreed
    listed = next(each for each in report.untested if "--val-range 'forest/x:[LOW,HIGH]'" in each.why)
    assert listed.what.startswith("forest/x outside [")


def test_the_failing_row_is_singled_out(tmp_path):
    report = verified(tmp_path, stump(900), stump(1100), diagnose=True)
    smallest = next(case for case in report.cases if case.name == report.findings[0].smallest_case)
    assert (report.verdict, smallest.shapes) == ("fail", {"x": (1, FEATURES)})


def test_the_users_range_is_kept(tmp_path):
    assert verified(tmp_path, PRODUCT, CLIPPED, val_range={"x": (-100, 100)}).verdict == "pass"


def test_a_changed_split_comes_first_and_those_beyond_the_budget_are_listed(tmp_path):
    report = verified(tmp_path, forest(rows=1), forest(moved, rows=1), budget=0.5)
    assert report.verdict == "fail"
    assert "values around some thresholds" in [each.what for each in report.untested]


def test_a_sigmoid_that_a_far_value_saturates_is_no_fault(tmp_path):
    spelt_out = graph("v = Max(x, t) n = Neg(v) e = Exp(n) s = Add(e, one) y = Div(one, s)", 1, t=-30.0, one=1.0)
    report = verified(tmp_path, spelt_out, graph("v = Max(x, t) y = Sigmoid(v)", 1, t=-30.0))
    assert report.verdict == "pass"
    assert any("lost in the rounding" in each.why for each in report.untested)
