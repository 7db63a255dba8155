"""Filter-and-refine search by a linear scan of scalar-quantized or binary rows."""
