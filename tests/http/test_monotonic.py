import numpy as np

from tests.api_helpers import (
    assert_problem,
    fit_records,
    get_card,
    get_membership_matrix,
    make_patients,
    post_fit,
    request_predictions,
)


def test_monotonic_option_is_applied_stored_and_validated(client):
    records = make_patients()
    monotonic = {"class": records[0]["outcome"], "decreasing": ["age"]}
    card = fit_records(client, records, options={"monotonic": monotonic})
    assert get_card(client, card["id"])["options"] == {"monotonic": monotonic}
    body = request_predictions(client, card, [{"age": age} for age in range(20, 90)])
    memberships = get_membership_matrix(body)[:, card["classes"].index(monotonic["class"])]
    assert np.diff(memberships).max() < 1e-4
    invalid = {"monotonic": monotonic | {"decreasing": ["sex"]}}
    problem = assert_problem(post_fit(client, records, options=invalid))
    assert problem["parameter"] == "options.monotonic"
