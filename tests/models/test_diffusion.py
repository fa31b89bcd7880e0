"""The sampler against the paper's steps, and on Gaussians, whose denoiser is known."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from neuralwx.models.diffusion import DiffusionOptions, preconditioned, sample

KEY = jax.random.key(0)


def white(key):
    return jax.random.normal(key, (200_000,))


def gaussian_denoiser(mean, std):
    return lambda z, level: mean + std**2 / (std**2 + level**2) * (z - mean)


def plain_sampler(options, denoise, noise):
    levels = [*options.levels, 0.0]
    z = levels[0] * noise()
    for level, following in itertools.pairwise(levels):
        gamma = min(options.churn / options.noise_levels, 2**0.5 - 1)
        raised = level * (1 + gamma) if level >= options.churn_min_noise else level
        z = z + options.churn_inflation * (raised**2 - level**2) ** 0.5 * noise()
        estimate = denoise(z, raised)
        if not following:
            return estimate
        middle = (raised * following) ** 0.5
        halfway = middle / raised * z + (1 - middle / raised) * estimate
        z = following / raised * z + (1 - following / raised) * denoise(halfway, middle)


def test_the_levels_are_the_papers():
    expected = [80, 62.0813, 47.7190, 1.0368, 0.6419, 0.0622, 0.03]
    np.testing.assert_allclose(
        DiffusionOptions().levels[[0, 1, 2, 13, 14, 18, 19]], expected, atol=1e-4
    )


def test_training_levels_follow_the_quantile_function():
    levels = jax.vmap(DiffusionOptions().training_level)(jax.random.split(KEY, 20_000))
    roots = np.quantile(levels ** (1 / 7), [0, 0.25, 0.5, 1])
    np.testing.assert_allclose(
        roots,
        np.interp([0, 0.25, 0.5, 1], [0, 1], [0.02 ** (1 / 7), 88 ** (1 / 7)]),
        atol=0.02,
    )


@pytest.mark.parametrize(
    "options",
    [
        DiffusionOptions(),
        DiffusionOptions(noise_levels=3),
        DiffusionOptions(noise_levels=1),
    ],
)
@jax.enable_x64(True)
def test_the_single_loop_takes_the_papers_steps_in_2n_minus_1_calls(options):
    field, calls = jnp.linspace(-2, 2, 5), []

    def denoise(z, level):
        return jnp.tanh(z) / (1 + level)

    def counted(z, level):
        jax.debug.callback(calls.append, level)
        return denoise(z, level)

    ours = sample(options, counted, lambda key: field, KEY)
    np.testing.assert_allclose(
        ours, plain_sampler(options, denoise, lambda: field), atol=1e-12
    )
    assert len(calls) == 2 * options.noise_levels - 1


@pytest.mark.parametrize(
    "options, limit",
    [
        (DiffusionOptions(noise_levels=200, churn=0.0, max_noise=800.0), 0.01),
        (DiffusionOptions(noise_levels=200, churn=25.0, churn_inflation=1.0), 0.01),
        # Twenty levels and inflated churn make the paper's own setting a little wide.
        (DiffusionOptions(), 0.06),
    ],
)
def test_samples_of_a_gaussian_have_its_mean_and_spread(options, limit):
    values = sample(options, gaussian_denoiser(0.7, 0.5), white, KEY)
    assert float(values.mean()) == pytest.approx(0.7, abs=0.01)
    assert float(values.std()) == pytest.approx(0.5, rel=limit)


def test_a_network_of_zeros_is_the_exact_denoiser_of_a_unit_gaussian():
    z, level = white(KEY), jnp.asarray(1.7)
    zeros = preconditioned(lambda z, level: 0 * z)
    np.testing.assert_allclose(
        zeros(z, level), gaussian_denoiser(0, 1)(z, level), rtol=1e-5
    )
