"""The weight audit and the float twin: what a graph's weights and structure show beyond the cases."""
