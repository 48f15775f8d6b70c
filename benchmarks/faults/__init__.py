"""The fault benchmark: wrong exports that `verify` must fail, beside correct ones that it must pass."""
