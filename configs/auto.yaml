# auto against a tuned kNN, forests, gradient boosting and an SVM, on the bundled data sets of up to 2,500 rows.
dataset: [glass, zoo, iris, wine, wdbc, digits, sonar, ionosphere, pima, vehicle,
          {path: vowel, group: auto}, segment, wisconsin, credit-g, vote, soybean, breast-cancer]
scores: [accuracy, brier]
cv: {folds: 10, repeats: 2, seed: 0}
control: auto
classifier:
  - auto
  - name: knn
    k: 1..30
    metric: [euclidean, manhattan, cosine]
    scale: minmax
    weights: [uniform, distance]
    tune: [k, metric, weights]
  - {name: sklearn.ensemble.RandomForestClassifier, label: forest, n_estimators: 100}
  - {name: sklearn.ensemble.ExtraTreesClassifier, label: extra-trees, n_estimators: 300}
  - {name: sklearn.ensemble.HistGradientBoostingClassifier, label: boosting}
  - {name: sklearn.svm.SVC, label: svm, scale: standard, C: [1, 10, 100], gamma: [scale, 0.01, 0.1], tune: [C, gamma]}
