"""Reference float64 implementations of the kernels, written from the formulas."""

import numpy as np

UNLABELED = -1


def compute_differences(rows, query, categorical_mask):
    """|x - y| for each row and feature, 0 or 1 for categories, and NaN where either is missing."""
    differences = np.abs(np.asarray(rows, float) - query)
    return np.where(categorical_mask, np.sign(differences), differences)


def compute_distances(rows, query, categorical_mask, p):
    differences = np.nan_to_num(compute_differences(rows, query, categorical_mask)).astype(
        np.longdouble
    )
    return (differences**p).sum(axis=1) ** (1 / p)


class Field:
    def __init__(self, rows, labels, charges, categorical_mask, class_count, law):
        self.rows, self.labels, self.charges = np.asarray(rows, float), labels, charges
        self.categorical_mask, self.class_count = categorical_mask, class_count
        self.p, self.falloff, self.step = law

    def compute_r(self, query):
        return np.maximum(
            compute_distances(self.rows, query, self.categorical_mask, self.p), self.step
        )

    def compute_pulls(self, query):
        return self.charges / self.compute_r(query) ** self.falloff

    def compute_memberships(self, query):
        pulls = self.compute_pulls(query)
        potentials = np.array([pulls[self.labels == k].sum() for k in range(self.class_count)])
        return (potentials / potentials.sum()).astype(float)

    def get_movable_mask(self, query):
        return ~self.categorical_mask & ~np.isnan(query)

    def compute_force(self, query, q):
        """`q` of None is gravity."""
        c = np.full(len(self.rows), -1.0)
        if q is not None:
            c = np.where(
                self.labels == UNLABELED, c, 1 - q * self.compute_memberships(query)[self.labels]
            )
        force = (self.compute_pulls(query) * c / self.compute_r(query) ** 2) @ (query - self.rows)
        return np.where(self.get_movable_mask(query), force, 0)

    def walk_query(self, query, q, max_steps):
        """Return the final position."""
        query, fraction, previous_force = query.astype(float), 0.5, np.zeros(len(query))
        for _ in range(max_steps):
            nearest = self.rows[
                compute_distances(self.rows, query, self.categorical_mask, self.p).argmin()
            ]
            distance = np.linalg.norm((nearest - query)[self.get_movable_mask(query)])
            force = self.compute_force(query, q)
            is_reversed = force @ previous_force < 0
            if (
                distance <= self.step
                or not force.any()
                or (is_reversed and fraction * distance <= self.step)
            ):
                break
            fraction, previous_force = fraction / 2 if is_reversed else fraction, force
            target = query + max(fraction * distance, self.step) * force / np.sqrt(force @ force)
            query = np.clip(target.astype(float), np.minimum(query, 0), np.maximum(query, 1))
        return query

    def solve_balance_q(self):
        """Eq. 8, with each source excluded from its index potential."""
        numerator = denominator = 0
        for index, row in enumerate(self.rows):
            pulls = self.compute_pulls(row)
            pulls[index] = 0
            potentials = np.array([pulls[self.labels == k].sum() for k in range(self.class_count)])
            numerator += pulls.sum()
            denominator += pulls @ (potentials / pulls.sum())[self.labels]
        return float(numerator / denominator)


def compute_common_distances(rows, query, categorical_mask):
    return np.sqrt(np.nansum(compute_differences(rows, query, categorical_mask) ** 2, axis=1))


def compute_d_max(rows, categorical_mask):
    return max(compute_common_distances(rows, row, categorical_mask).max() for row in rows) or 1.0


def compute_fwpd(rows, query, categorical_mask, alpha):
    w = np.isfinite(rows).sum(axis=0)
    penalty = np.isnan(rows - query) @ w / w.sum()
    d = compute_common_distances(rows, query, categorical_mask)
    return (1 - alpha) * d / compute_d_max(rows, categorical_mask) + alpha * penalty


def compute_votes(rows, query, categorical_mask, alpha, k, is_distance_weighted):
    """Return each row's fraction of the vote."""
    deltas = compute_fwpd(rows, query, categorical_mask, alpha)
    deltas[np.isnan(rows - query).all(axis=1)] = 1e30
    cutoff = np.sort(deltas)[k - 1]
    tied_mask = np.isclose(deltas, cutoff, rtol=4e-6, atol=0)
    nearer_mask = (deltas < cutoff) & ~tied_mask
    votes = nearer_mask + tied_mask * (k - nearer_mask.sum()) / tied_mask.sum()
    if is_distance_weighted:
        votes /= np.maximum(deltas, 1e-12)
    return votes / votes.sum()
