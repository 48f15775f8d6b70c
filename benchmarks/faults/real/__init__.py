"""The fault benchmark at real size: pairs of a faulty folder and its sound twin, in published models."""
