"""The parts of the experiments that take a user's data, or stand for the real world."""

import numpy as np
import pytest
from measurements import read_run
from problems import cartpole, cartpole_system

import lqrkhs_jax as lq

TABLE = "t,u,y\n10,1,0.5\n11.5,0,\n12,2,0.25\n"


def read(tmp_path, text, **layout):
    (tmp_path / "run.csv").write_text(text, layout.get("encoding", "utf-8"))
    return read_run(tmp_path / "run.csv", "t", ["u"], ["y"], **layout)


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (TABLE, {}),
        ("\ufeff" + TABLE.replace("\n", "\r\n"), {}),
        ("y , t , u\n0.25, 12, 2\n,,\n\nNA, 11.5, 0\n0.5, 10, 1\n", {}),
        (TABLE.replace("5\n", "5,\n"), {}),
        ("y,t,u\r\r0.5,10,1\r\r,11.5,0\r\r0.25,12,2", {}),
        ("°C\n" + TABLE, {"skiprows": 1, "encoding": "cp1252"}),
        (TABLE.replace(",", "\t"), {"sep": "\t", "encoding": "utf-16"}),
        (TABLE.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        ("Heater, run 3\n" + TABLE, {"skiprows": 1}),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, layout):
    expected = [[0, 1, 0.5], [1.5, 0, np.nan], [2, 2, 0.25]]
    np.testing.assert_array_equal(np.column_stack(read(tmp_path, text, **layout)), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace(",", ";"), "no column 't'.*--separator"),
        (TABLE.replace("0.25", "#DIV/0!"), "'#DIV/0!' in column 'y', data row 3"),
        (TABLE.replace("11.5,0", "11.5,"), "no value in column 'u', data row 2"),
        (TABLE.replace("t,u,y", "t,u,y,y"), "two columns called 'y'"),
        (TABLE.replace("t,u,y", "t,u,y,y "), "two columns called 'y'"),
        (TABLE + "0,1,0.5\n1,1,0.5\n", "turns from 12 to 0 at data row 4"),
        (TABLE.replace(".", ","), "Cannot read"),
        ("t,u,y\n", "at least two values"),
        ("", "Cannot read"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)


def test_a_point_is_not_a_decimal_comma(tmp_path):
    with pytest.raises(ValueError, match="'1.000' in column 't', data row 2"):
        read(tmp_path, "t;u;y\n999;1;0,5\n1.000;1;0,5\n", sep=";", decimal=",")


def test_the_cartpole_linearises_to_its_model():
    found, exact = lq.linearise(cartpole, np.zeros(4), 0)[0], cartpole_system()
    np.testing.assert_allclose(np.c_[found.A, found.B], np.c_[exact.A, exact.B], atol=1e-12)
