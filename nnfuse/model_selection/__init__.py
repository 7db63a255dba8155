"""Cross-validation splits, fold assignment and leakage detection."""
