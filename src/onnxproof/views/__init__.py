"""From a Report to what people read."""
