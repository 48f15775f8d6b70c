"""Fused decoders. What a layer computes decides whether it is fused, and one that does not fit stays plain."""
