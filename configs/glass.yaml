# The parameter grid of Malini Devi, Seetha and Sunitha's swarm paper, on the glass data.
dataset: glass
metric: [euclidean, cosine, minkowski, hamming, cityblock]
scale: minmax  # for every metric, cosine included
k: [6, 12, 18]
cv: {folds: 10, repeats: 1, seed: 0}
classifier:
  - knn
  - fused
  - knn-pso
  - centroid-pso
  - {name: knn, label: knn-k, k: 1..30, tune: [k]}  # the baseline for knn-pso-k, paired by metric
  - {name: knn-pso, label: knn-pso-k, k: 1..30, tune: [k]}  # the swarm also optimises k
