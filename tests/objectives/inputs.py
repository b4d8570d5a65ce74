def sample_inputs(objective, x0):
    """Return the arguments of the student, the target and the loss, for fresh times and noise."""
    return objective.make_inputs(x0, objective.sample_times_and_noise(x0), "auto")[:3]
