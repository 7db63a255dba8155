# Tables 2 and 3 and the figures of the swarm paper, on the zoo data.
dataset: zoo
metric: [euclidean, cosine, minkowski, hamming, cityblock]
scale: minmax  # for every metric, cosine included
k: [7, 14, 21]
cv: {folds: 10, repeats: 5, seed: 0}
objective: quantization  # the paper's Eq. 7
refine: false
classifier:
  - knn
  - knn-pso
  - {name: centroid-pso, label: centroid-pso-knn, init: knn}  # the paper's KNN_PSO
  - {name: centroid-pso, label: centroid-pso-random, init: random}  # the paper's standard PSO
  - {name: centroid-pso, label: centroid-pso-bare, recentre: false, jumps: 0}  # KNN_PSO without recentring or jumps
