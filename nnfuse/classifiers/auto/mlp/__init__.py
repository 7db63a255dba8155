"""The MLP member of `auto`: small cross-fitted networks whose class probabilities serve as an embedding."""
