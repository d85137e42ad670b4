import numpy as np

from gapfield import GapfieldClassifier


def build_classifier(**parameters):
    return GapfieldClassifier("fwpd", **parameters)


def generate_data(row_count=60):
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % 3
    return rng.normal(size=(row_count, 4)) + 4 * labels[:, None], labels


def get_feature_kinds(model):
    return {feature["name"]: feature["kind"] for feature in model.card_["features"]}
