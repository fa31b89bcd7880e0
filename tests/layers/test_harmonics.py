import dataclasses

import jax
import numpy as np
import pytest
from dinosaur import spherical_harmonic

from neuralwx.geometry.grids import Grid
from neuralwx.layers.harmonics import quadratic_sphere, sphere_of


@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 3)])
@pytest.mark.parametrize("grid", ["", "16x9"])
def test_transforms_and_their_gradients_are_dinosaurs(grid, leading):
    ours = sphere_of(Grid.named(grid)) if grid else quadratic_sphere(6)
    theirs = dataclasses.replace(
        ours, spherical_harmonics_impl=spherical_harmonic.FastSphericalHarmonics
    )
    x = np.random.default_rng(0).normal(size=(*leading, *ours.nodal_shape))

    def through(sphere):
        y, pull_back = jax.vjp(lambda x: sphere.to_nodal(sphere.to_modal(x) ** 2), x)
        return y, *pull_back(x)

    found, expected = jax.jit(lambda: (through(ours), through(theirs)))()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_program_holds_each_table_once():
    sphere = quadratic_sphere(6)

    def many(x):
        for _ in range(3):
            x = sphere.to_modal(sphere.to_nodal(x) ** 2)
        return x.sum()

    program = jax.make_jaxpr(jax.grad(many))(np.ones((2, *sphere.modal_shape)))
    assert sum(np.ndim(table) == 3 for table in program.consts) == 2


def test_one_program_can_use_both_precisions():
    programs = []  # JAX remembers a table's type for as long as a program holds it.
    for wide, limit in ((False, 1e-5), (True, 1e-13), (False, 1e-5)):
        with jax.enable_x64(wide):
            sphere = quadratic_sphere(5)
            programs.append(jax.jit(lambda x, s=sphere: s.to_nodal(s.to_modal(x))))
            found = programs[-1](np.ones(sphere.nodal_shape))
            np.testing.assert_allclose(found, 1, rtol=limit)
