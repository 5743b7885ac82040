"""Members of `RESULTS` as plain Python objects."""

import copy
import pickle

import jax
import numpy as np
import pytest

from lqrkhs_jax import RESULTS


def outcome(fine):
    return RESULTS.where(fine, RESULTS.successful, RESULTS.stalled)


def test_a_member_prints_its_name_and_looks_up_its_message():
    for member in (RESULTS.successful, jax.jit(outcome)(True)):
        assert {str(member), repr(member), f"{member}"} == {"RESULTS.successful"}
        assert isinstance(member, RESULTS) and RESULTS[member] == ""
    assert "stopped making progress" in RESULTS[outcome(False)]
    batch = jax.vmap(outcome)(np.array([True, False]))
    assert str(batch) == "RESULTS(['successful' 'stalled'])"
    assert (batch == RESULTS.stalled).tolist() == [False, True]
    printed = []
    jax.eval_shape(lambda fine: printed.append(str(outcome(fine))), True)
    assert printed == ["RESULTS(i32[])"]
    with pytest.raises(Exception, match="stopped making progress"):
        outcome(False).error_if(jax.numpy.zeros(1), True)


def test_a_member_survives_copying():
    for member in (RESULTS.stalled, jax.jit(outcome)(False)):
        for twin in (copy.deepcopy(member), pickle.loads(pickle.dumps(member))):
            assert twin == RESULTS.stalled and str(twin) == "RESULTS.stalled"
            assert jax.tree.structure(twin) == jax.tree.structure(member)
