"""Filter-and-refine search with a float32 k-d tree."""
