"""Compare training recipes by the distance from the data against CPU time, the optimiser's cost included."""

import shlex
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.classifier import Classifier
from diffperf.commands.train_flags import parse_flags
from diffperf.data.batches import open_batches
from diffperf.data.dataset import summarize_dataset
from diffperf.data.held_out import split_held_out
from diffperf.runs.build import build_network, build_trainer, open_data
from diffperf.runs.model import TrainedModel
from diffperf.runs.resolve import fit_to_data

# The baseline: the defaults of diffperf 0.1. Later flags override these.
RELEASED = "--optimizer adam --precision fp32 --sigma-data 0.5 --held-out 0 --channels 16 --multipliers 1 2"
RELEASED_IMM = f"{RELEASED} --imm.k 10 --imm.a 1 --imm.b 4 --imm.second-time identity --imm.time-scale 1000"
TUNED_ADAM = "--optimizer adam --warmup-steps 40 --betas 0.8 0.99 --imm.time-scale 1"
SMALL = "--resolution 16 --multipliers 1 2 4 --batch-size 32"


class Comparison(NamedTuple):
    """The released recipe takes `steps` steps, and each other one gets `time_fraction` of its CPU time."""

    flags: str  # of diffperf.train, for all recipes
    steps: int
    seeds: int = 3
    time_fraction: float = 1 / 3
    sampling_steps: tuple[int, ...] = (1, 2, 4)
    scored_fractions: tuple[float, ...] = (1,)  # the fractions of the run at which it is scored
    tuned_adam: bool = False


COMPARISONS = {
    "Fashion-MNIST": Comparison(f"--data {{fashion}} {SMALL}", 900, scored_fractions=(0.33, 1), tuned_adam=True),
    "Fashion-MNIST, four times as long": Comparison(f"--data {{fashion}} {SMALL}", 3600, 1),
    "Fashion-MNIST, 8 channels": Comparison(f"--data {{fashion}} {SMALL} --channels 8", 750),
    "CIFAR-10": Comparison(f"--data {{cifar}}/train {SMALL}", 900),
    "digits": Comparison("--data digits", 1700),
    "Fashion-MNIST, MeanFlow": Comparison(f"--data {{fashion}} {SMALL} --objective meanflow", 500, 1, 1 / 2),
    "Fashion-MNIST, TD": Comparison(f"--data {{fashion}} {SMALL} --objective td", 500, 1, 1 / 2, (6,)),
    "Fashion-MNIST, EDM": Comparison(f"--data {{fashion}} {SMALL} --objective edm", 600, 1, 1 / 2, (6,)),
}


class Runner:
    def __init__(self, flags, stack):
        config, _ = parse_flags(shlex.split(f"--device cpu --workers 1 {flags}"))
        self.dataset = open_data(config)
        self.data = summarize_dataset(self.dataset)
        self.config = config = fit_to_data(config, self.data)
        self.trainer = build_trainer(config, self.data, build_network(config, self.data))
        training_data, _ = split_held_out(self.dataset, config.held_out)
        options = {"batch_size": config.batch_size, "seed": config.seed, "device": self.trainer.device, "workers": 1}
        self.batches, self.seconds = stack.enter_context(open_batches(training_data, first=0, **options)), 0.0

    def step(self):
        start = time.process_time()
        self.trainer.step(next(self.batches).x0)
        self.seconds += time.process_time() - start

    def compute_scores(self, classifier, sampling_steps, samples):
        model = TrainedModel(self.trainer.average, self.config, self.data)
        distances = {
            str(model.count_network_calls(steps)): classifier.compute_distance(
                model.sample(samples, steps=steps, batch_size=50)
            )
            for steps in sampling_steps
        }
        return {"steps": self.trainer.steps, "seconds": self.seconds, "distances": distances}


def compare_recipes(comparison, seed, samples):
    """Yield a row for each recipe and scored fraction. The recipes alternate, so timing drift affects all alike."""
    baseline = RELEASED if "--objective" in comparison.flags else RELEASED_IMM
    recipes = {"released": baseline, "default": ""} | ({"tuned Adam": TUNED_ADAM} if comparison.tuned_adam else {})
    with ExitStack() as stack:
        runners = {name: Runner(f"{flags} {comparison.flags} --seed {seed}", stack) for name, flags in recipes.items()}
        released, *others = runners.values()
        classifier = Classifier(released.dataset)
        for mark in comparison.scored_fractions:
            while released.trainer.steps < round(mark * comparison.steps):
                released.step()
                for other in others:
                    # The next step must fit too.
                    while (
                        other.seconds * (1 + 1 / max(other.trainer.steps, 1))
                        < comparison.time_fraction * released.seconds
                    ):
                        other.step()
            for name, runner in runners.items():
                row = {
                    "contender": name,
                    "flags": f"{recipes[name]} {comparison.flags}".strip(),
                    "seed": seed,
                    "mark": mark,
                }
                yield row | runner.compute_scores(classifier, comparison.sampling_steps, samples)
