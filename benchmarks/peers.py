"""Peer classifiers, as learners for `cross_validate`."""

import warnings
from functools import partial

import numpy as np
from catboost import CatBoostClassifier, Pool
from lightgbm import LGBMClassifier, early_stopping
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, StandardScaler
from sklearn.svm import SVC

from gapfield.core.arrays import Doubles
from gapfield.core.samples import FeatureSpace, Samples
from gapfield.core.validation.cross_validation import FitFunction, PredictFunction
from gapfield.core.validation.metrics import compute_log_loss
from gapfield.core.validation.missingness import mask_cells
from gapfield.core.validation.splits import create_holdout_split

MASKED_LEVELS = (0.2, 0.4, 0.6, 0.8)
TUNED_MASKED_LEVELS = (0.25, 0.5)
MAX_ROUNDS = 1500
EARLY_STOPPING_ROUNDS = 50

warnings.filterwarnings("ignore", module="sklearn|lightgbm")


def train_lightgbm(samples: Samples, levels: tuple[float, ...] = ()) -> LGBMClassifier:
    """Augment `samples` with one randomly masked copy per level."""
    return _fit_lightgbm(LGBMClassifier(verbose=-1, n_jobs=1), _add_masked_copies(samples, levels))


def _add_masked_copies(samples: Samples, levels: tuple[float, ...]) -> Samples:
    rng = np.random.default_rng(0)
    values = np.vstack(
        [samples.values, *(mask_cells(samples.values, level, rng) for level in levels)]
    )
    return Samples(values, np.tile(samples.labels, 1 + len(levels)), samples.space)


def _fit_lightgbm(model: LGBMClassifier, samples: Samples, **options) -> LGBMClassifier:
    indices = np.flatnonzero(samples.space.categorical_mask).tolist()
    return model.fit(samples.values, samples.labels, categorical_feature=indices, **options)


def fit_default_lightgbm(samples: Samples, levels: tuple[float, ...] = ()) -> PredictFunction:
    return partial(_predict_proba, train_lightgbm(samples, levels), samples.space)


def fit_random_forest(samples: Samples) -> PredictFunction:
    model = RandomForestClassifier(200, random_state=0).fit(samples.values, samples.labels)
    return partial(_predict_proba, model, samples.space)


def fit_imputed_knn(samples: Samples) -> PredictFunction:
    model = make_pipeline(StandardScaler(), KNNImputer(), KNeighborsClassifier(5))
    model.fit(_encode_one_hot(samples.values, samples.space), samples.labels)
    return lambda queries: _predict_proba(
        model, samples.space, _encode_one_hot(queries, samples.space)
    )


def fit_imputed_svm(samples: Samples) -> PredictFunction:
    preprocessor = make_pipeline(StandardScaler(), IterativeImputer(max_iter=5, random_state=0))
    model = SVC(C=3, probability=True, random_state=0)
    model.fit(
        preprocessor.fit_transform(_encode_one_hot(samples.values, samples.space)), samples.labels
    )

    def predict_proba(queries: Doubles) -> Doubles:
        imputed = preprocessor.transform(_encode_one_hot(queries, samples.space))
        probabilities, row_indices = (
            _predict_proba(model, samples.space, imputed),
            np.arange(len(queries)),
        )
        # Platt scaling may disagree with `predict`. Swap, so that the SVM's label is scored.
        svm_labels, argmax_labels = model.predict(imputed), probabilities.argmax(axis=1)
        probabilities[row_indices, svm_labels], probabilities[row_indices, argmax_labels] = (
            probabilities[row_indices, argmax_labels],
            probabilities[row_indices, svm_labels],
        )
        return probabilities

    return predict_proba


def _split_for_tuning(samples: Samples) -> tuple[Samples, Samples]:
    """Hold out 20% of the subjects, excluding rows whose class is absent from the training set."""
    training_set, validation_set = map(
        samples.take, create_holdout_split(samples, 0.2, np.random.default_rng(0))
    )
    return training_set, validation_set.take(training_set.class_counts[validation_set.labels] > 0)


def fit_tuned_lightgbm(
    samples: Samples, levels: tuple[float, ...] = (), **options
) -> PredictFunction:
    """Tune the leaf and round counts on held-out subjects, then refit on all rows."""
    training_set, validation_set = (
        _add_masked_copies(part, levels) for part in _split_for_tuning(samples)
    )
    parameters = {"learning_rate": 0.05, "colsample_bytree": 0.8, "verbose": -1, "n_jobs": 1}
    candidates = [
        _fit_lightgbm(
            LGBMClassifier(num_leaves=leaf_count, n_estimators=MAX_ROUNDS, **parameters, **options),
            training_set,
            eval_set=[(validation_set.values, validation_set.labels)],
            callbacks=[early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        for leaf_count in (7, 31)
    ]
    best_model = min(candidates, key=lambda model: min(model.best_score_["valid_0"].values()))
    best_model.set_params(n_estimators=best_model.best_iteration_)
    return partial(
        _predict_proba,
        _fit_lightgbm(best_model, _add_masked_copies(samples, levels)),
        samples.space,
    )


def fit_tuned_catboost(samples: Samples) -> PredictFunction:
    categorical_mask = samples.space.categorical_mask

    def build_pool(values: Doubles, labels=None) -> Pool:
        cells = values.astype(object)
        cells[:, categorical_mask] = np.nan_to_num(values[:, categorical_mask], nan=-1).astype(int)
        return Pool(cells, labels, cat_features=np.flatnonzero(categorical_mask).tolist())

    parameters = {
        "learning_rate": 0.08,
        "thread_count": 1,
        "allow_writing_files": False,
        "verbose": 0,
    }
    training_set, validation_set = (
        build_pool(part.values, part.labels) for part in _split_for_tuning(samples)
    )
    tuning_model = CatBoostClassifier(
        MAX_ROUNDS, early_stopping_rounds=EARLY_STOPPING_ROUNDS, **parameters
    )
    round_count = tuning_model.fit(training_set, eval_set=validation_set).best_iteration_ + 1
    model = CatBoostClassifier(round_count, **parameters).fit(
        build_pool(samples.values, samples.labels)
    )
    return lambda queries: _predict_proba(model, samples.space, build_pool(queries))


def fit_tuned_logistic(samples: Samples) -> PredictFunction:
    """Use quantile-transformed numbers with missing indicators, and one-hot categories."""
    categorical_mask = samples.space.categorical_mask

    def fit_logistic(subset: Samples, c: float) -> PredictFunction:
        numeric_pipeline = make_pipeline(
            QuantileTransformer(output_distribution="normal", random_state=0),
            SimpleImputer(add_indicator=True),
        )
        encoder = OneHotEncoder(handle_unknown="ignore")
        transformer = make_column_transformer(
            (numeric_pipeline, ~categorical_mask), (encoder, categorical_mask)
        )
        model = make_pipeline(transformer, LogisticRegression(C=c, max_iter=300))
        return partial(_predict_proba, model.fit(subset.values, subset.labels), samples.space)

    training_set, validation_set = _split_for_tuning(samples)
    c_values = (0.01, 0.1, 1.0)
    losses = [
        compute_log_loss(
            fit_logistic(training_set, c)(validation_set.values), validation_set.labels
        )
        for c in c_values
    ]
    return fit_logistic(samples, c_values[np.argmin(losses)])


def _predict_proba(model, space: FeatureSpace, queries: Doubles) -> Doubles:
    """Return one column per class, including classes that are absent from the training fold."""
    fold_probabilities = model.predict_proba(queries)
    probabilities = np.zeros((len(fold_probabilities), space.class_count))
    probabilities[:, model.classes_] = fold_probabilities
    return probabilities


def _encode_one_hot(values: Doubles, space: FeatureSpace) -> Doubles:
    return np.hstack(
        [
            np.where(np.isnan(column), np.nan, column == np.arange(count)) if count > 2 else column
            for column, count in zip(values.T[:, :, None], space.category_counts, strict=True)
        ]
    )


UNTUNED_PEERS: dict[str, FitFunction] = {
    "lightgbm": fit_default_lightgbm,
    "lightgbm_masked": partial(fit_default_lightgbm, levels=MASKED_LEVELS),
    "forest": fit_random_forest,
    "knn_imputed": fit_imputed_knn,
    "svm_imputed": fit_imputed_svm,
}
TUNED_PEERS: dict[str, FitFunction] = {
    "lightgbm": fit_tuned_lightgbm,
    "lightgbm_masked": partial(fit_tuned_lightgbm, levels=TUNED_MASKED_LEVELS),
    "catboost": fit_tuned_catboost,
    "logistic": fit_tuned_logistic,
}
