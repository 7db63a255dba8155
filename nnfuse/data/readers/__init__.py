"""Read each supported file format into a `RawTable`. The entry point is `format_detection.open_raw_table`."""
