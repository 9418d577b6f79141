"""Each job from its config to its end: train and resume; evaluate, sample and export; check."""
