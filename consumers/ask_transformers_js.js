// Writes the answers of our exports in transformers.js. Usage: node ask_transformers_js.js EXPORTS ANSWERS.json [TASK...]

import { readFileSync, writeFileSync } from "node:fs";
import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import * as hf from "@huggingface/transformers";

const CLASSES = {
  classification: hf.AutoModelForSequenceClassification,
  generation: hf.AutoModelForCausalLM,
  hybrid: hf.AutoModelForCausalLM,
  translation: hf.AutoModelForSeq2SeqLM,
  speech: hf.AutoModelForSpeechSeq2Seq,
  picture: hf.AutoModelForVision2Seq,
};
const WAV_HEADER_BYTES = 44;

const readTaskFile = (name) => readFileSync(new URL(`tasks/${name}`, import.meta.url));

async function heard(file, folder) {
  const extractor = await hf.AutoFeatureExtractor.from_pretrained(folder);
  const bytes = readTaskFile(file).subarray(WAV_HEADER_BYTES);
  const clip = Float32Array.from({ length: bytes.length / 2 }, (_, index) => bytes.readInt16LE(2 * index) / 32768);
  return { inputs: (await extractor(clip)).input_features, language: "en", task: "transcribe" };
}

// This client goes on decoding a finished row until the whole batch is done, where Python pads it.
function upToEnd(row, promptLength, endId) {
  const end = row.indexOf(endId, promptLength);
  return end < 0 ? row : row.slice(0, end + 1);
}

async function askAboutPicture(name, task, model) {
  const processor = await hf.AutoProcessor.from_pretrained(name);
  const image = await hf.RawImage.read(fileURLToPath(new URL(`tasks/${task.image}`, import.meta.url)));
  const content = [{ type: "image" }, { type: "text", text: task.inputs[0] }];
  const text = processor.apply_chat_template([{ role: "user", content }], { add_generation_prompt: true });
  const inputs = await processor(text, [image], { do_image_splitting: false });
  const sequences = await model.generate({ ...inputs, do_sample: false, max_new_tokens: task.new_tokens });
  await model.dispose();
  return { task: name, rows: sequences.tolist().map((row) => row.map(Number)) };
}

// The first input alone, then all as one batch. This client's Whisper takes only one clip a call.
async function ask(name) {
  const task = JSON.parse(readTaskFile(`${name}.json`));
  const model = await CLASSES[name].from_pretrained(name, { dtype: "fp32" });
  if (task.image) return askAboutPicture(name, task, model);
  const tokenizer = await hf.AutoTokenizer.from_pretrained(name);
  const isDecoder = CLASSES[name] === hf.AutoModelForCausalLM;
  tokenizer.padding_side = isDecoder ? "left" : "right";
  const rows = [];
  const batches = name === "speech" ? task.inputs.map((file) => [file]) : [task.inputs];
  for (const batch of [task.inputs.slice(0, 1), ...batches]) {
    const inputs = name === "speech" ? await heard(batch[0], name) : tokenizer(batch, { padding: true });
    if (name === "classification") {
      const { logits } = await model(inputs);
      rows.push(...logits.tolist().map((scores) => model.config.id2label[scores.indexOf(Math.max(...scores))]));
    } else {
      const sequences = await model.generate({ ...inputs, do_sample: false, max_new_tokens: task.new_tokens });
      const promptLength = isDecoder ? inputs.input_ids.dims[1] : 1;
      rows.push(...sequences.tolist().map((row) => upToEnd(row.map(Number), promptLength, tokenizer.eos_token_id)));
    }
  }
  await model.dispose();
  return { task: name, rows };
}

const [exports, target, ...tasks] = process.argv.slice(2);
Object.assign(hf.env, { allowRemoteModels: false, localModelPath: resolve(exports), useFSCache: false });
const answers = {};
for (const name of tasks.length ? tasks : Object.keys(CLASSES)) {
  answers[`transformers.js, ${name}`] = await ask(name);
}
writeFileSync(target, JSON.stringify(answers));
