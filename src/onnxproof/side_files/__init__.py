"""Holds the files beside the graphs against the original's, by what their clients make of them."""
