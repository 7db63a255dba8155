"""Run the scikit-learn grid search that is the baseline for `nnfuse run`.

Usage: python grid_search.py DATA.csv METRICS K_VALUES FOLDS REPEATS, with comma-separated lists.

This is a standalone script because its start-up time, imports included, is measured.
"""

import sys

import pandas as pd
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler

if __name__ == "__main__":
    path, metrics, k_values, fold_count, repeat_count = sys.argv[1:]
    frame = pd.read_csv(path)
    search = GridSearchCV(
        Pipeline([("scale", MinMaxScaler()), ("knn", KNeighborsClassifier(p=3))]),
        {"knn__metric": metrics.split(","), "knn__n_neighbors": [int(k) for k in k_values.split(",")]},
        cv=RepeatedStratifiedKFold(n_splits=int(fold_count), n_repeats=int(repeat_count), random_state=0),
        n_jobs=-1,
        refit=False,
        error_score="raise",
    )
    search.fit(frame.iloc[:, :-1].to_numpy(float), pd.factorize(frame.iloc[:, -1], sort=True)[0])
    print(search.cv_results_["mean_test_score"].mean())
