"""The Optimum-style API, as a thin face on the same engine."""
