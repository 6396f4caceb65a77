"""One forward of a converted model."""
