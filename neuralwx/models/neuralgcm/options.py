"""NeuralGCM's sizes and settings."""

import dataclasses

from neuralwx.errors import UserError

PROFILES = ("divergence", "temperature_variation", "u", "v", "vorticity")
HUMIDITY = "specific_humidity"
CLOUDS = ("specific_cloud_ice_water_content", "specific_cloud_liquid_water_content")
TRACERS = (*CLOUDS, HUMIDITY)
LOG_PRESSURE = "log_surface_pressure"
FIELDS = (*PROFILES, *TRACERS, LOG_PRESSURE)


@dataclasses.dataclass(frozen=True)
class NeuralGCMOptions:
    """The defaults are the paper's stochastic 1.4° model.

    Attributes:
      layers: equal sigma layers.
      dynamics_wavenumbers: zonal ones of the dynamical core, on a quadratic grid.
      time_step: must divide the data's step.
      physics_steps: network calls in a time step.
      dynamics_steps: steps of the dynamical core for each of those.
      diffusion_minutes, stability_minutes: the filters' e-folding times at the last
        wavenumber, for each step of the dynamics as if it were a physics step.
      tendency_factor, correction_factor, orography_factor: scale the outputs of the
        physics, those of the encoder and decoder, and the learned orography.
      memory: give the physics the previous state, which a second encoder starts.
      noise_hours, noise_kilometres: the first scales of each random field. With none
        the model is deterministic.
      surface_networks: embed land and ice by networks, rather than by constants.
      learned_orography: in which of "dynamics", "encoder" and "decoder".
      decoder_inputs: the fields that the decoder reads, where the model has them.
      decoder_derivatives: whether it reads their derivatives too.
      encoder_filters: (field, attenuation, order, cutoff) for the encoded state.
      fix_mean_pressure: hold the global mean surface pressure at its first value.
      rematerialize: keep only the states between physics steps for the gradient.

    The rest depart from the paper, and help a small model to learn sooner:
      normalize_by_level: measure each level's own mean and spread for every feature.
      decoder_noise: let the decoder read the random fields. What a coarse state cannot
        hold then gets its spread there, and not from noise that grows in the dynamics.
      initial_output_scale: multiplies the first weights of the networks' last layers.
    """

    layers: int = 32
    dynamics_wavenumbers: int = 126
    time_step: str = "1h"
    physics_steps: int = 2
    dynamics_steps: int = 5
    diffusion_minutes: float = 120.0
    diffusion_order: int = 3
    stability_minutes: float = 4.0
    stability_order: int = 10
    stability_cutoff: float = 0.4
    tendency_factor: float = 0.02
    correction_factor: float = 0.01
    orography_factor: float = 1e-5
    width: int = 384
    blocks: int = 5
    convolution_width: int = 64
    convolution_outputs: int = 32
    positional_channels: int = 8
    memory: bool = False
    noise_hours: tuple[float, ...] = (1, 2, 4, 8, 14, 23, 35, 52, 73, 100)
    noise_kilometres: tuple[float, ...] = (
        84, 201, 410, 751, 1268, 2016, 3054, 4449, 6275, 8612,
    )  # fmt: skip
    surface_networks: bool = True
    learned_orography: tuple[str, ...] = ("dynamics",)
    decoder_inputs: tuple[str, ...] = (*PROFILES, HUMIDITY)
    decoder_derivatives: bool = True
    encoder_filters: tuple[tuple[str, float, float, float], ...] = ()
    fix_mean_pressure: bool = False
    rematerialize: bool = True
    normalize_by_level: bool = False
    decoder_noise: bool = False
    initial_output_scale: float = 1.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            least = 2 if field.name in ("layers", "dynamics_wavenumbers") else 1
            if field.type is int and getattr(self, field.name) < least:
                raise UserError(f"model.{field.name} must be at least {least}.")
        if not min(self.diffusion_minutes, self.stability_minutes) > 0:
            raise UserError(
                "model.diffusion_minutes and stability_minutes must be positive."
            )
        scales = (*self.noise_hours, *self.noise_kilometres)
        if (
            len(self.noise_hours) != len(self.noise_kilometres)
            or min(scales, default=1) <= 0
        ):
            raise UserError(
                "model.noise_hours and model.noise_kilometres need one positive number "
                "each for every random field."
            )
        if self.decoder_noise and not self.noise_hours:
            raise UserError(
                "model.decoder_noise needs random fields in model.noise_hours."
            )
        for name, chosen, known in (
            (
                "learned_orography",
                self.learned_orography,
                ("dynamics", "encoder", "decoder"),
            ),
            ("decoder_inputs", self.decoder_inputs, FIELDS),
            ("encoder_filters", [each[0] for each in self.encoder_filters], FIELDS),
        ):
            if unknown := set(chosen) - set(known):
                raise UserError(
                    f"model.{name} has {min(unknown)!r}. Use {', '.join(known)}."
                )
