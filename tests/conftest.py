"""One tiny model and one export of it, shared by every test that needs something to check or to break."""

import os
import shutil

import pytest

import onnxproof

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # threads that spin would take the other worker's core


@pytest.fixture(scope="session", autouse=True)
def no_graph_cache_of_the_user(tmp_path_factory):
    """Hub downloads stay where they are."""
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def qa_model():
    """A question-answering BERT: three inputs and two outputs. Copy it before changing it."""
    from support.qa_bert import build_qa_bert

    return build_qa_bert()


@pytest.fixture(scope="session")
def qa_checkpoint(qa_model, tmp_path_factory):
    """That model's folder, with a tokenizer."""
    from support.qa_bert import save_with_tokenizer

    return save_with_tokenizer(qa_model, tmp_path_factory.mktemp("qa_checkpoint"))


@pytest.fixture(scope="session")
def qa_report(qa_model, tmp_path_factory):
    return onnxproof.export(qa_model, tmp_path_factory.mktemp("qa_export") / "onnx")


@pytest.fixture
def qa_export(qa_report, tmp_path):
    """A copy of the exported folder that the test may damage."""
    return shutil.copytree(qa_report.folder, tmp_path / "qa_export")
