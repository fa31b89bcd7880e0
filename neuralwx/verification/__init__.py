"""Scores, baselines and the report."""

from neuralwx.verification.scores import Verification, verify
from neuralwx.verification.spectra import zonal_spectrum
from neuralwx.verification.tables import to_frame

__all__ = ["Verification", "to_frame", "verify", "zonal_spectrum"]
