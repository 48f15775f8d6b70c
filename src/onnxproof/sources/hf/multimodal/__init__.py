"""Language models that take images or audio in the place of some of their tokens."""
