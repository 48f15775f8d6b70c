"""Folders whose graph is right, and whose tokenizer, processor or settings give other answers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import tokenizers
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from .. import exports
from ..folder import Folder
from ..pairs import Kind, pair
from ..texts import SENTENCES
from ..witnesses import Use

side_pair = partial(pair, Kind.SIDE_FILES)


@Use
def second_turn_of_a_chat(path: Path) -> Any:
    turns = [("user", "Hello"), ("assistant", "Hello!"), ("user", "How far is the moon?")]
    chat = [{"role": role, "content": content} for role, content in turns]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@Use
def ids_of_unusual_words(path: Path) -> Any:
    return transformers.AutoTokenizer.from_pretrained(path)("The naïve informants gazed at a café.")["input_ids"]


@Use
def segments_of_a_pair(path: Path) -> Any:
    """Read from tokenizer.json alone, as programs in Rust and JavaScript do."""
    encoding = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json")).encode(*SENTENCES[:2])
    return encoding.ids, encoding.type_ids


@Use
def embedding_of_a_paragraph(path: Path) -> Any:
    return SentenceTransformer(str(path), device="cpu").encode(" ".join(SENTENCES), show_progress_bar=False)


@Use
def label_of_a_review(path: Path) -> Any:
    return transformers.pipeline("text-classification", str(path), device="cpu")(SENTENCES[3])[0]["label"]


def _picture() -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))


@Use
def pixels_by_transformers(path: Path) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(path)(_picture(), return_tensors="pt").pixel_values.numpy()


@Use
def pixels_by_timm(path: Path) -> Any:
    settings = timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{path}"))
    return timm.data.create_transform(**settings)(_picture()).numpy()


@Use
def transcript_of_a_beep(path: Path) -> Any:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(path)
    beep = 0.5 * np.sin(0.17 * np.arange(32_000))
    features = extractor(beep, sampling_rate=16_000, return_tensors="pt").input_features
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(path)
    return model.generate(features, language="en", max_new_tokens=12).tolist()


def template_in_its_own_file(folder: Folder) -> None:
    template = folder.json("tokenizer_config.json").pop("chat_template")
    (folder.path / "chat_template.jinja").write_text(template.replace("message['role']", "message.role"))


@side_pair(exports.SMOLLM2, second_turn_of_a_chat, template_in_its_own_file)
def template_leaves_the_assistants_turns_open(folder: Folder) -> None:
    config = folder.json("tokenizer_config.json")
    closed_if_asked = "+ ('' if message['role'] == 'assistant' else '<|im_end|>')"
    config["chat_template"] = config["chat_template"].replace("+ '<|im_end|>'", closed_if_asked)


def stop_token_in_a_list(folder: Folder) -> None:
    settings = folder.json("generation_config.json")
    settings["eos_token_id"] = [settings["eos_token_id"]]


@side_pair(exports.WHISPER, transcript_of_a_beep, stop_token_in_a_list)
def stop_token_of_the_english_model(folder: Folder) -> None:
    folder.json("generation_config.json")["eos_token_id"] = 50_256


def suppressed_tokens_in_another_order(folder: Folder) -> None:
    folder.json("generation_config.json")["suppress_tokens"].reverse()


@side_pair(exports.WHISPER, transcript_of_a_beep, suppressed_tokens_in_another_order)
def suppressed_tokens_lost(folder: Folder) -> None:
    folder.json("generation_config.json")["suppress_tokens"] = []


def merges_stored_as_pairs(folder: Folder) -> None:
    model = folder.json("tokenizer.json")["model"]
    model["merges"] = [merge.split(" ") for merge in model["merges"]]


@side_pair(exports.DISTILGPT2, ids_of_unusual_words, merges_stored_as_pairs)
def last_merge_lost(folder: Folder) -> None:
    """As by a reader that drops the last line of merges.txt, taking it for empty."""
    folder.json("tokenizer.json")["model"]["merges"].pop()
    merges = folder.path / "merges.txt"
    merges.write_text("".join(merges.read_text().splitlines(keepends=True)[:-1]))


def _strip_accents(folder: Folder, strip: bool) -> None:
    folder.json("tokenizer.json")["normalizer"]["strip_accents"] = strip
    folder.json("tokenizer_config.json")["strip_accents"] = strip


def stripping_of_accents_spelt_out(folder: Folder) -> None:
    _strip_accents(folder, True)


@side_pair(exports.OPTIMUM_SST2, ids_of_unusual_words, stripping_of_accents_spelt_out)
def accents_kept(folder: Folder) -> None:
    _strip_accents(folder, False)


def vocabulary_sorted_in_the_file(folder: Folder) -> None:
    model = folder.json("tokenizer.json")["model"]
    model["vocab"] = dict(sorted(model["vocab"].items()))


@side_pair(exports.XENOVA, ids_of_unusual_words, vocabulary_sorted_in_the_file)
def two_words_exchanged_in_the_vocabulary(folder: Folder) -> None:
    ids = folder.json("tokenizer.json")["model"]["vocab"]
    ids["gazed"], ids["stared"] = ids["stared"], ids["gazed"]
    (folder.path / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(ids, key=ids.get)))


def older_form_of_the_pair_template(folder: Folder) -> None:
    processor = {"type": "BertProcessing", "cls": ["[CLS]", 101], "sep": ["[SEP]", 102]}
    folder.json("tokenizer.json")["post_processor"] = processor


@side_pair(exports.RERANKER, segments_of_a_pair, older_form_of_the_pair_template)
def second_text_marked_as_the_first(folder: Folder) -> None:
    for piece in folder.json("tokenizer.json")["post_processor"]["pair"]:
        next(iter(piece.values()))["type_id"] = 0


def pooling_defaults_spelt_out(folder: Folder) -> None:
    folder.json("1_Pooling/config.json").update(pooling_mode_lasttoken=False, include_prompt=True)


@side_pair(exports.MINILM, embedding_of_a_paragraph, pooling_defaults_spelt_out)
def class_token_for_mean_pooling(folder: Folder) -> None:
    folder.json("1_Pooling/config.json").update(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)


def normalising_stage_has_an_empty_folder(folder: Folder) -> None:
    (folder.path / folder.json("modules.json")[-1]["path"]).mkdir(exist_ok=True)


@side_pair(exports.MINILM, embedding_of_a_paragraph, normalising_stage_has_an_empty_folder)
def normalising_stage_lost(folder: Folder) -> None:
    folder.json("modules.json").pop()


def limit_copied_to_the_tokenizer(folder: Folder) -> None:
    """As sentence-transformers does when it saves a model."""
    folder.json("tokenizer_config.json")["model_max_length"] = 256


@side_pair(exports.MINILM, embedding_of_a_paragraph, limit_copied_to_the_tokenizer)
def texts_cut_at_half_the_limit(folder: Folder) -> None:
    folder.json("sentence_bert_config.json")["max_seq_length"] = 128


def labels_listed_backwards(folder: Folder) -> None:
    config = folder.json("config.json")
    config["id2label"] = dict(reversed(config["id2label"].items()))


@side_pair(exports.SST2, label_of_a_review, labels_listed_backwards)
def labels_exchanged(folder: Folder) -> None:
    labels = {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}, "label2id": {"POSITIVE": 0, "NEGATIVE": 1}}
    folder.json("config.json").update(labels)


def rescaling_folded_into_the_normalisation(folder: Folder) -> None:
    config = folder.json("preprocessor_config.json")
    config.update({key: [255 * each for each in config[key]] for key in ("image_mean", "image_std")}, do_rescale=False)


@side_pair(exports.DINOV2, pixels_by_transformers, rescaling_folded_into_the_normalisation)
def bilinear_for_bicubic_resizing(folder: Folder) -> None:
    folder.json("preprocessor_config.json")["resample"] = int(Image.Resampling.BILINEAR)


def citations_dropped_from_the_config(folder: Folder) -> None:
    for key in ("origin_url", "paper_ids"):
        del folder.json("config.json")["pretrained_cfg"][key]


@side_pair(exports.RESNET, pixels_by_timm, citations_dropped_from_the_config)
def timms_default_crop(folder: Folder) -> None:
    folder.json("config.json")["pretrained_cfg"]["crop_pct"] = 0.875
