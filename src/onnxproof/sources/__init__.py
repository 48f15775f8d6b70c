"""The originals, as their own libraries load them."""
