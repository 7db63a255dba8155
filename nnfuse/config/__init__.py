"""Parsing and validation of study configs, from YAML files or Python mappings."""
