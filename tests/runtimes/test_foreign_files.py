"""Which files are taken from a folder or the Hub, and what is checked in them before anything runs."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from detection import test_detect_on_hub

import onnxproof
from onnxproof import GraphError, OnnxproofError
from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.text import silent
from onnxproof.graphs.graph_file import read_graph
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession
from onnxproof.targets.discovery import bundle_among, bundle_around, obtain_bundle

hub, REPO = test_detect_on_hub.hub, test_detect_on_hub.REPO

WEIGHTS = np.arange(400, dtype=np.float32).tobytes()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1600\n"
SEQ2SEQ = ["encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"]


def external(name, rows, location):
    tensor = onnx.TensorProto(name=name, dims=[rows], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


def lookup(location="weights.bin", rows=400):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        lookup (int64[rows] ids) => (float[rows] picked) { picked = Gather(table, ids) }
    """)
    model.graph.initializer.append(external("table", rows, location))
    return model


def taken(layout):
    return [path.as_posix() for path in layout.paths]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("onnx/model.onnx onnx/model_fp16.onnx onnx/model_quantized.onnx onnx/text_model.onnx", "onnx/model.onnx"),
        ("model_quantized.onnx onnx/model.onnx", "onnx/model.onnx"),
        ("net.onnx net-int8.onnx net_q4f16.onnx ._net.onnx", "net.onnx"),
        ("model_fp16.onnx model_fp32.onnx", "model_fp32.onnx"),
        ("encoder_model_q4.onnx decoder_model_merged_q4.onnx", "encoder_model_q4.onnx decoder_model_merged_q4.onnx"),
        ("prefill.onnx decode.onnx", "prefill.onnx decode.onnx"),
    ],
)
def test_the_float32_or_only_variant_is_taken_and_the_rest_named(files, expected):
    layout = bundle_among(Path(), files.split(), "here")
    assert taken(layout) == expected.split()
    left = {file for file in files.split() if file not in expected.split() and not file.startswith(".")}
    assert all(file in layout.notes[0].partition("Not checked")[2] for file in left)
    assert bool(layout.notes) == bool(left)


@pytest.mark.parametrize("files", ["a.onnx b.onnx", "model_fp16.onnx model_q4.onnx", "unet/model.onnx"])
def test_a_folder_without_an_obvious_choice_is_refused(files):
    with pytest.raises(OnnxproofError, match=f"{files.split()[0]}.*Give the file"):
        bundle_among(Path(), files.split(), "here")


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("encoder_model.onnx", SEQ2SEQ),
        ("decoder_with_past_model.onnx", SEQ2SEQ[:3]),
        ("decoder_model_merged_q4.onnx", ["encoder_model_q4.onnx", "decoder_model_merged_q4.onnx"]),
        ("decoder_model_merged_fp16.onnx", ["encoder_model.onnx", "decoder_model_merged_fp16.onnx"]),
        ("model.onnx", ["model.onnx"]),
    ],
)
def test_one_file_brings_the_rest_of_its_set(chosen, expected):
    files = [*SEQ2SEQ, "model.onnx", "encoder_model_q4.onnx", chosen]
    assert taken(bundle_around(Path(), files, chosen)) == expected


@pytest.mark.parametrize(
    ("source", "graph"),
    [(REPO, "onnx/model.onnx"), (f"hf://{REPO}/blob/main/onnx/model_q4.onnx", "onnx/model_q4.onnx")],
)
def test_only_the_graph_taken_and_its_data_are_downloaded_and_run_from_the_cache(hub, source, graph):
    graphs = ("onnx/model.onnx", "onnx/model_q4.onnx")
    files = {name: lookup(f"{Path(name).stem}.bin").SerializeToString() for name in graphs}
    hub.revisions["main"] = files | {name.replace(".onnx", ".bin"): WEIGHTS for name in graphs}
    layout = obtain_bundle("original", source, HubOptions(revision="of-the-original"), silent)
    fetched = {path.split("/", 5)[5] for _, path, _ in hub.requests if "/resolve/" in path}
    assert fetched == {graph, graph.replace(".onnx", ".bin")}
    assert read_graph(layout.paths[0]).data_files[0].is_symlink()
    assert OnnxRuntimeSession(layout.paths[0]).run(["picked"], {"ids": np.array([399])})[0] == 399


@pytest.mark.parametrize(
    "typed",
    ["exported", "exports/modle", "exprots/model", "a/b/c", "./a", "a/b.onnx", "a/onnx", "~nobody/x", Path(REPO)],
)
def test_a_mistyped_path_never_goes_to_the_hub(hub, tmp_path, monkeypatch, typed):
    (tmp_path / "exports" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OnnxproofError, match="does not exist"):
        onnxproof.verify("original", typed)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("content", "phrase"), [(None, "is missing"), (WEIGHTS[:-1], "cut short"), (LFS_POINTER, "git lfs pull")]
)
def test_unusable_external_data_fails_before_the_model_is_loaded(qa_checkpoint, tmp_path, content, phrase):
    onnx.save(lookup(), tmp_path / "model.onnx")
    if content:
        (tmp_path / "weights.bin").write_bytes(content)
    report = onnxproof.verify(qa_checkpoint, tmp_path)
    assert (report.verdict, report.findings[0].kind, report.model.reference) == ("fail", "invalid_graph", None)
    assert phrase in report.reason
    assert "weights.bin" in report.reason


def test_a_graph_that_is_a_git_lfs_pointer(tmp_path):
    (tmp_path / "model.onnx").write_bytes(LFS_POINTER)
    with pytest.raises(GraphError, match="git lfs pull"):
        read_graph(tmp_path / "model.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "sparse"])
def test_data_outside_the_folder_is_refused(tmp_path, way):
    outside, folder = tmp_path / "outside.bin", tmp_path / "export"
    outside.write_bytes(WEIGHTS)
    folder.mkdir()
    (folder / "weights.bin").write_bytes(WEIGHTS)
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    locations = {"parent": "../outside.bin", "absolute": outside, "link": "link", "linked folder": "up/outside.bin"}
    model = lookup(str(locations.get(way, "weights.bin")))
    if way == "sparse":
        model.graph.sparse_initializer.add(values=external("few", 4, "../outside.bin"))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(GraphError, match="outside its folder"):
        read_graph(folder / "model.onnx")


def test_data_above_2_gb_is_checked_without_being_read(tmp_path):
    rows, path = 700_000_000, tmp_path / "model.onnx"
    path.write_bytes(lookup(rows=rows).SerializeToString())
    with (tmp_path / "weights.bin").open("wb") as data:
        data.truncate(4 * rows)
        tracemalloc.start()
        try:
            assert read_graph(path).checker_complaint() is None
            assert tracemalloc.get_traced_memory()[1] < 1 << 24
        finally:
            tracemalloc.stop()
        data.truncate(4 * rows - 1)
    with pytest.raises(GraphError, match=f"cut short.*needs {4 * rows}"):
        read_graph(path)


def test_verify_downloads_the_side_files_that_go_with_the_graph(hub):
    wanted = {"config.json", "tokenizer.json", "1_Pooling/config.json", "onnx/genai_config.json"}
    others = {"openvino/config.json", "model.safetensors", "own.py"}
    graph = {"onnx/model.onnx": lookup("model.bin").SerializeToString(), "onnx/model.bin": WEIGHTS}
    hub.revisions["main"] = graph | dict.fromkeys(wanted | others, b"{}")
    obtain_bundle("original", REPO, HubOptions(), silent, with_side_files=True)
    assert {path.split("/", 5)[5] for _, path, _ in hub.requests if "/resolve/" in path} == {*graph, *wanted}
