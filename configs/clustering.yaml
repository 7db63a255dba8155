# The grid of Malini Devi, Seetha and Sunitha's swarm paper as a clustering study. The paper uses k = 6, 12, 18 on glass
# and k = 7, 14, 21 on zoo; each data set runs both here.
dataset: [glass, zoo]
metric: [euclidean, cosine, minkowski, hamming, cityblock]
scale: minmax  # for every metric, cosine included
k: [6, 7, 12, 14, 18, 21]
runs: 10
objective: quantization  # the paper's Eq. 7
scores: [quantization, sse, silhouette, adjusted_rand, nmi, accuracy, purity]
control: knn
clusterer:
  - kmeans
  # The paper's three, with the standard velocity update and no local search.
  - knn
  - {name: pso, recentre: false, jumps: 0, refine: false, inertia: 0.729, iterations: 40, patience: 20}
  - {name: knn-pso, recentre: false, jumps: 0, refine: false, inertia: 0.729, iterations: 40, patience: 20}
  - {name: knn-pso, label: knn-pso-default, objective: auto}  # this project's objective and operators
