"""Changes that let a model be traced. They last for the trace only, and the reference never sees them."""
