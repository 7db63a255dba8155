"""Reproducible PDF and PNG figures that stay legible in greyscale and for colour-blind readers."""
