"""Baseline classifiers and regressors for the accuracy benchmark.

Each function fits `X_train` (n_train, n_features) and `y_train` (n_train,), and predicts `X_test`. A `predict_with_*`
function takes class codes and returns probabilities of shape (n_test, n_classes). A `regress_with_*` function takes
and returns numbers.
"""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def predict_with_catboost(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with CatBoost at its defaults."""
    from catboost import CatBoostClassifier

    nominal_columns = list(X_train.select_dtypes("category"))
    model = CatBoostClassifier(cat_features=nominal_columns, verbose=False, allow_writing_files=False)
    return model.fit(_encode_categories(X_train), y_train).predict_proba(_encode_categories(X_test))


def predict_with_lightgbm(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with LightGBM at its defaults."""
    from lightgbm import LGBMClassifier

    return (
        LGBMClassifier(verbose=-1)
        .fit(_sanitize_column_names(X_train), y_train)
        .predict_proba(_sanitize_column_names(X_test))
    )


def predict_with_early_stopped_lightgbm(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with LightGBM at a low learning rate, with early stopping on 10% of the training rows."""
    import lightgbm

    X_fit, X_validation, y_fit, y_validation = train_test_split(
        _sanitize_column_names(X_train), y_train, test_size=0.1, stratify=y_train, random_state=0
    )
    model = lightgbm.LGBMClassifier(n_estimators=2000, learning_rate=0.05, min_child_weight=1, verbose=-1)
    model.fit(
        X_fit, y_fit, eval_X=X_validation, eval_y=y_validation, callbacks=[lightgbm.early_stopping(50, verbose=False)]
    )
    return model.predict_proba(_sanitize_column_names(X_test))


def predict_with_random_forest(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with a random forest of 300 trees."""
    model = RandomForestClassifier(300, n_jobs=-1, random_state=0)
    return make_pipeline(_build_preprocessor(), model).fit(X_train, y_train).predict_proba(X_test)


def predict_with_logistic_regression(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with L2-regularised logistic regression."""
    return (
        make_pipeline(_build_preprocessor(), LogisticRegression(max_iter=2000))
        .fit(X_train, y_train)
        .predict_proba(X_test)
    )


def regress_with_catboost(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with CatBoost at its defaults."""
    from catboost import CatBoostRegressor

    nominal_columns = list(X_train.select_dtypes("category"))
    model = CatBoostRegressor(cat_features=nominal_columns, verbose=False, allow_writing_files=False)
    return model.fit(_encode_categories(X_train), y_train).predict(_encode_categories(X_test))


def regress_with_lightgbm(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with LightGBM at its defaults."""
    from lightgbm import LGBMRegressor

    model = LGBMRegressor(verbose=-1)
    return model.fit(_sanitize_column_names(X_train), y_train).predict(_sanitize_column_names(X_test))


def regress_with_random_forest(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with a random forest of 300 trees that considers a third of the features at each split."""
    model = RandomForestRegressor(300, max_features=1 / 3, n_jobs=-1, random_state=0)
    return make_pipeline(_build_preprocessor(), model).fit(X_train, y_train).predict(X_test)


def regress_with_ridge(X_train: pd.DataFrame, y_train: np.ndarray, X_test: pd.DataFrame) -> np.ndarray:
    """Predict with ridge regression, whose penalty is selected by leave-one-out."""
    model = RidgeCV(alphas=np.logspace(-3, 3, 13))
    return make_pipeline(_build_preprocessor(), model).fit(X_train, y_train).predict(X_test)


def _build_preprocessor():
    """Build a transformer that median-imputes and standardises numeric columns and one-hot encodes the others."""
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), make_column_selector(dtype_include=float)),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), make_column_selector(dtype_include="category")),
    )


def _encode_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Replace categories with integer codes (−1 if missing), because CatBoost rejects missing categorical values."""
    return frame.assign(**{name: column.cat.codes for name, column in frame.select_dtypes("category").items()})


def _sanitize_column_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Rename the columns to x0, x1, ..., because LightGBM rejects some characters in feature names."""
    return frame.set_axis([f"x{index}" for index in range(frame.shape[1])], axis="columns")
