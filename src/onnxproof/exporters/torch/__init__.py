"""Exports PyTorch modules through torch.export."""
