"""A run's score on the digits: the Fréchet distance of the pixels, and each digit's fraction of the samples."""

import numpy as np
import torch
from sklearn.svm import SVC

from diffperf import load
from diffperf.data.sources import DIGITS, open_dataset
from diffperf.evaluation.frechet import compute_frechet_distance, compute_statistics

MAX_DISTANCE, MIN_CLASS_FRACTION = 0.40, 0.05


def score(run, num, steps, seed):
    dataset, model = open_dataset(DIGITS), load(run)
    if model.data.fingerprint != dataset.fingerprint():
        raise ValueError(f"{run} was not trained on the digits")
    samples = model.sample(num, seed=seed, steps=steps, batch_size=500).numpy().reshape(num, -1)
    digits = dataset.read(np.arange(len(dataset))).reshape(len(dataset), -1)
    class_fractions = np.bincount(SVC().fit(digits, dataset.labels).predict(samples), minlength=10) / num
    distance = compute_frechet_distance(
        compute_statistics([torch.from_numpy(samples)]), compute_statistics([torch.from_numpy(digits)])
    )
    return {"frechet_distance": distance, "shares": class_fractions.tolist()}
