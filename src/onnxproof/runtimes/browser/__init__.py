"""onnxruntime-web in headless Chromium, on WebAssembly or WebGPU."""
