"""From MNE recordings to the covariances that the estimators take.

The defaults are the paper's preprocessing: 8 to 30 Hz, from 0.5 to 3.5 s after each cue.
"""

try:
    from diffot_lightning.eeg.trials import Trials, covariances, match_channels
except ModuleNotFoundError as error:
    raise ImportError(
        "diffot_lightning.eeg needs MNE and pyRiemann: pip install 'diffot-lightning[eeg]'."
    ) from error

__all__ = ["Trials", "covariances", "match_channels"]
