"""Small ONNX models written in ONNX's text syntax, which need no PyTorch."""

import numpy as np
import onnx

WIDTH, VOCABULARY, POSITIONS = 32, 50, 24


def save_graph(path, text, weights=None, opsets='"" : 17'):
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {text}")
    for name, value in (weights or {}).items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path


def matrices(**shapes):
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}


_ERF = "curve = Erf(scaled)"
_TANH = """
    square = Mul(up, up)
    cube = Mul(square, up)
    small = Mul(cube, cubic)
    sum = Add(up, small)
    inner = Mul(sum, slope)
    curve = Tanh(inner)
"""


def save_encoder(path, tanh=False, epsilon="1e-12", change_weights=None):
    """One transformer layer with unnamed axes, and input names that say nothing."""
    square = (WIDTH, WIDTH)
    weights = matrices(words=(VOCABULARY, WIDTH), places=(POSITIONS, WIDTH), q=square, w1=(WIDTH, 64), w2=(64, WIDTH))
    weights |= {"gain": np.full(WIDTH, 1.1), "bias": np.full(WIDTH, 0.1), "b1": np.full(64, 0.05)}
    weights = change_weights(weights) if change_weights else weights
    numbers = {"one": 1.0, "half": 0.5, "root": 2**0.5, "masked": -1e4, "shrink": WIDTH**-0.5, "zero": 0, "step": 1}
    numbers |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5} if tanh else {}
    text = f"""
    encoder (int64[?, ?] a, int64[?, ?] b) => (float[?, ?, {WIDTH}] y) {{
        shape = Shape(a)
        length = Gather(shape, step)
        range = Range(zero, length, step)
        word = Gather(words, a)
        place = Gather(places, range)
        both = Add(word, place)
        x = LayerNormalization<epsilon = {epsilon}>(both, gain, bias)
        kept = Cast<to = 1>(b)
        rows = Unsqueeze(kept, axis)
        dropped = Sub(one, rows)
        penalty = Mul(dropped, masked)
        query = MatMul(x, q)
        keys = Transpose<perm = [0, 2, 1]>(x)
        products = MatMul(query, keys)
        scores = Mul(products, shrink)
        allowed = Add(scores, penalty)
        shares = Softmax(allowed)
        mixed = MatMul(shares, x)
        wide = MatMul(mixed, w1)
        up = Add(wide, b1)
        scaled = Div(up, root)
        {_TANH if tanh else _ERF}
        lifted = Add(curve, one)
        doubled = Mul(up, lifted)
        active = Mul(doubled, half)
        down = MatMul(active, w2)
        residual = Add(down, x)
        y = LayerNormalization<epsilon = {epsilon}>(residual, gain, bias)
    }}"""
    return save_graph(path, text, weights | numbers | {"axis": [1]})


def save_optimised(source, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return path


def save_decoder(path, total="Concat<axis = 1>(past, new)"):
    """Each token's logits are a running sum, which later steps take from the cache."""
    text = f"""
    decoder (int64[n, s] input_ids, float[n, p, 8] past) => (float[n, s, 20] logits, float[n, t, 8] present) {{
        new = Gather(words, input_ids)
        present = {total}
        sums = CumSum(present, step)
        length = Shape<start = 1>(input_ids)
        start = Neg(length)
        own = Slice(sums, start, end, axis)
        logits = MatMul(own, head)
    }}"""
    text = text.replace("past", '"past_key_values.0.key"').replace("present", '"present.0.key"')
    return save_graph(path, text, matrices(words=(20, 8), head=(8, 20)) | {"step": 1, "end": [1 << 30], "axis": [1]})
