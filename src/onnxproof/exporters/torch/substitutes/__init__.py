"""Functions that stand in for PyTorch's and torchvision's in a trace, where those fix a size or do not translate."""
