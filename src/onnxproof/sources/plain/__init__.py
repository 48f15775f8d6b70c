"""PyTorch modules of no library, whose interface is learnt from samples."""
