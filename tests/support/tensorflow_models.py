"""Tiny TensorFlow models of every format. Run as a script, so that TensorFlow stays out of the test process."""

import json
import sys
from functools import partial, reduce
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras

import onnxproof


def trained(model):
    """Weights away from their initial zeros and ones, which would hide faults."""
    generator = np.random.default_rng(0)
    model.set_weights([(each + generator.uniform(0.02, 0.1, each.shape)) for each in model.get_weights()])
    return model


def attention():
    """Ids as floats, as Keras takes them by default; a second input; GELU; outputs in a dictionary."""
    layers = keras.layers
    ids, extra = keras.Input((None,), name="ids"), keras.Input((3,), name="extra")
    x = layers.Embedding(37, 16)(ids)
    x = layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(2, 8)(x, x))
    states = layers.Dense(16, activation="gelu")(x)
    pooled = layers.Concatenate()([layers.GlobalAveragePooling1D()(states), extra])
    return trained(keras.Model({"ids": ids, "extra": extra}, {"states": states, "logits": layers.Dense(4)(pooled)}))


def convolutions():
    layers = keras.layers
    images = keras.Input((None, None, 3), name="images")
    x = layers.Conv2D(8, 3, strides=2)(layers.Rescaling(1 / 255)(images))
    x = layers.Conv2D(8, 3, padding="same", groups=4)(x)  # Keras compiles this one
    features = layers.Conv2D(8, 3, name="features")(layers.ReLU()(layers.BatchNormalization()(x)))
    scores = layers.Dense(5, name="scores")(layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(features)))
    return trained(keras.Model(images, [scores, features]))


def recurrent():
    layers = tf_keras.layers
    tokens = tf_keras.Input((None,), dtype="int32", name="tokens")
    x = layers.LSTM(8)(layers.Embedding(50, 8)(tokens))
    return trained(tf_keras.Model(tokens, layers.Dense(3, name="sentiment")(x + x)))


def with_lambda(library):
    x = library.Input((4,), name="x")
    return library.Model(x, library.layers.Lambda(lambda value: value * 2, output_shape=(4,), name="double")(x))


def save_function(folder, function, **specs):
    module = tf.Module()
    generator = np.random.default_rng(0)
    module.table, module.positions = (tf.Variable(generator.normal(size=(n, 8)).astype("f")) for n in (29, 20))
    traced = tf.function(lambda **inputs: function(module, **inputs))
    tf.saved_model.save(module, str(folder), signatures=traced.get_concrete_function(**specs))


def positioned(module, input_ids, attention_mask):
    x = tf.gather(module.table, input_ids) + tf.gather(module.positions, tf.range(tf.shape(input_ids)[1]))
    x = tf.nn.gelu(x) * tf.cast(attention_mask, tf.float32)[..., None]
    return {"states": x, "total": tf.reduce_sum(x, axis=1)}


def writing(module, x):
    tf.io.write_file("written_by_the_model", "text")
    return {"y": x}


def save_frozen(folder):
    """Constants in place of variables, and integers as the only input: there is nothing else to perturb."""
    generator = np.random.default_rng(0)
    table, *matrices = (tf.constant(generator.normal(0, 0.3, (n, 64)).astype("f")) for n in (30, *[64] * 8))

    def layers(module, ids):
        return {"states": reduce(lambda x, matrix: tf.tanh(x @ matrix), matrices, tf.gather(table, ids))}

    save_function(folder, layers, ids=tf.TensorSpec((None, 12), tf.int32))


def export_loaded(folder):
    """Exports one loaded model, and holds that export against three that differ from it a little."""

    def build(epsilon=1e-5, approximate=False, factor=1):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        gelu = layers.Activation(partial(keras.activations.gelu, approximate=approximate))
        scaling = layers.Normalization(mean=np.linspace(0, 1, 200), variance=np.linspace(1, 2, 200))
        stack = [scaling, layers.Dense(8), layers.LayerNormalization(epsilon=epsilon), gelu, layers.Dense(4)]
        model = trained(keras.Sequential([keras.Input((200,), name="x"), *stack]))
        model.layers[-1].kernel.assign(model.layers[-1].kernel * factor)
        return model

    model, output = build(), folder / "loaded_export"
    before = model.get_weights()
    results = {"export": onnxproof.export(model, output).verdict}
    results["unchanged"] = all(map(np.array_equal, before, model.get_weights()))
    others = {"epsilon": build(epsilon=1e-3), "gelu": build(approximate=True), "weight": build(factor=1 + 1e-4)}
    results |= {name: onnxproof.verify(other, output).verdict for name, other in others.items()}
    (folder / "loaded.json").write_text(json.dumps(results))


def main(folder):
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)
    attention().save(folder / "attention.keras")
    (folder / "convolutions").mkdir()
    convolutions().save(folder / "convolutions" / "model.h5")
    lstm = recurrent()
    lstm.save(folder / "recurrent.h5")
    lstm.save_weights(folder / "weights_only.h5")
    tf2onnx.convert.from_keras(lstm, opset=15, output_path=str(folder / "recurrent_by_tf2onnx.onnx"))
    with_lambda(keras).save(folder / "lambda.keras")
    with_lambda(keras).save(folder / "lambda_3.h5")
    with_lambda(tf_keras).save(folder / "lambda_2.h5")
    rows, matrices = tf.TensorSpec((None, None), tf.int64), tf.TensorSpec((None, 3, 3))
    save_function(folder / "positioned", positioned, input_ids=rows, attention_mask=rows)
    save_function(folder / "unconvertible", lambda module, x: {"y": tf.math.lgamma(x)}, x=matrices)
    save_function(folder / "writing", writing, x=matrices)
    save_frozen(folder / "frozen")
    export_loaded(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
