"""The folder layouts that clients load: the names of the graphs, and the files beside them."""
