// Does in onnxruntime-web what page.py asks for. messages.py has the format of commands and replies.

const LENGTH_BYTES = 4;
const VERBOSE = 0;
const ERRORS_ONLY = 3;
const ARRAYS = {
  bool: Uint8Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

const sessions = new Map();
let ort;
let backend;
let log = [];

// Only the runtime's log says where it has placed the nodes.
for (const level of ["debug", "log", "info", "warn", "error"]) {
  console[level] = (...words) => log.push(words.join(" "));
}

const commands = {
  async start(request) {
    backend = request.backend;
    ort = await import(`./ort/${request.module}`);
    ort.env.logLevel = "error";
    ort.env.wasm.wasmPaths = new URL("ort/", location).href;
    ort.env.wasm.numThreads = request.threads;
    ort.env.webgpu.powerPreference = "high-performance";
    const { uaFullVersion } = await navigator.userAgentData.getHighEntropyValues(["uaFullVersion"]);
    return { browser: uaFullVersion, adapter: backend === "webgpu" ? await describeAdapter() : null };
  },

  async load({ graph, data, onCpu }) {
    const session = await ort.InferenceSession.create(graph, {
      executionProviders: [onCpu.length ? { name: backend, forceCpuNodeNames: onCpu } : backend],
      externalData: data,
      logSeverityLevel: backend === "webgpu" ? VERBOSE : ERRORS_ONLY,
    });
    sessions.set(graph, session);
    const ports = [...(session.inputMetadata ?? []), ...(session.outputMetadata ?? [])];
    return {
      inputs: session.inputNames,
      unfit: ports.filter((port) => !(port.type in ARRAYS || port.type === "string")).map((port) => port.name),
      threads: ort.env.wasm.numThreads,
      log,
    };
  },

  async run({ graph, outputs }, feeds) {
    const start = performance.now();
    const tensors = await sessions.get(graph).run(feeds, outputs, { logSeverityLevel: ERRORS_ONLY });
    return { milliseconds: performance.now() - start, tensors };
  },

  async unload({ graph }) {
    await sessions.get(graph).release();
    sessions.delete(graph);
    return {};
  },
};

async function describeAdapter() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: ort.env.webgpu.powerPreference });
  if (!adapter) return null;
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  return {
    name: [vendor, architecture, description].filter(Boolean).join(" "),
    is_software: Boolean(isFallbackAdapter ?? adapter.isFallbackAdapter),
    has_float16: adapter.features.has("shader-f16"),
  };
}

function decode(buffer) {
  const length = new DataView(buffer).getUint32(0, true);
  const request = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, LENGTH_BYTES, length)));
  let end = LENGTH_BYTES + length;
  const feeds = request.tensors.map(({ name, type, dims, strings, bytes }) => {
    const data = strings ?? new ARRAYS[type](buffer.slice(end, (end += bytes)));
    return [name, new ort.Tensor(type, data, dims)];
  });
  return [request, Object.fromEntries(feeds)];
}

function encode({ tensors = {}, ...fields }) {
  const contents = [];
  const entries = Object.entries(tensors).map(([name, { type, dims, data }]) => {
    if (type === "string") return { name, type, dims, strings: data };
    contents.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    return { name, type, dims, bytes: data.byteLength };
  });
  const header = new TextEncoder().encode(JSON.stringify({ ...fields, tensors: entries }));
  const parts = [new Uint8Array(Uint32Array.of(header.length).buffer), header, ...contents];
  const message = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let end = 0;
  for (const part of parts) {
    message.set(part, end);
    end += part.length;
  }
  return message;
}

async function answer(message) {
  log = [];
  try {
    const [request, feeds] = decode(message);
    return encode(await commands[request.command](request, feeds));
  } catch (error) {
    return encode({ error: String(error?.message ?? error), trapped: error instanceof WebAssembly.RuntimeError, log });
  }
}

// The server never answers this. When either side ends, the connection closes and tells the other.
fetch("lifeline").catch(() => close());

try {
  for (let reply = encode({}); ; ) {
    const response = await fetch("exchange", { method: "POST", body: reply });
    reply = await answer(await response.arrayBuffer());
  }
} finally {
  close();
}
