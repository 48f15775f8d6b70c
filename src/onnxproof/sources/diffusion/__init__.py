"""The networks of diffusers pipelines. Each is an original of its own."""
