"""Centroid-based clustering under any metric with coordinates: k-means, neighborhood centroids and swarms."""
