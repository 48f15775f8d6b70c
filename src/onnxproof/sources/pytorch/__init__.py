"""What all originals that run on PyTorch have in common."""
