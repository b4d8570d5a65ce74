"""A trained network with its sampler, independent of a trainer: loading, sampling and exporting."""
