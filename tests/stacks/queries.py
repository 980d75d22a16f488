"""What a run's store says of each step, to compare with a trainer's own figures."""

from tests.records import rows


def scalars(store, run, name, rank):
    query = "select step, value from scalars where run = ? and name = ? and rank = ?"
    return dict(rows(store, query, run, name, rank))


def norms(store, run):
    query = "select step, grad_norm from merged_gradients where run = ? and level = 'model'"
    return dict(rows(store, query, run))
