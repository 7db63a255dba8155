# Each classifier, tuned within the training folds, on the bundled data sets of up to 1,000 rows.
dataset: [glass, zoo, iris, wine, wdbc, sonar, ionosphere, pima, vehicle,
          {path: vowel, group: auto}, wisconsin, credit-g, vote, soybean, breast-cancer]
k: 1..30
tune: [k]
scores: [accuracy, balanced_accuracy, f1_macro]
cv: {folds: 10, repeats: 1, seed: 0}
classifier:
  - knn
  - fused
  - fused-radius
  - knn-pso
  - {name: centroid-pso, k: [10, 20]}  # k is the number of clusters; each value adds five swarm runs
  - adaptive
  - local-mean
  - fuzzy-rough
  - auto
