# Nearest-neighbour regressors against ridge regression and a random forest, on the bundled regression sets.
dataset: [diabetes, cpu, housing, ozone, servo]
scores: [rmse, mae, r2]
cv: {folds: 10, repeats: 1, seed: 0}
control: auto
regressor:
  - auto
  - {name: knn, k: 1..30, weights: [uniform, distance], tune: [k, weights]}
  - {name: knn, label: local-linear, aggregate: linear, k: [15, 30, 60], tune: [k]}
  - {name: fused, k: 1..30, tune: [k]}
  - {name: sklearn.linear_model.RidgeCV, label: ridge, scale: standard}
  - {name: sklearn.ensemble.RandomForestRegressor, label: forest, n_estimators: 100}
