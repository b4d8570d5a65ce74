"""The quality and the memory of distillation with two time inputs. Training is limited by CPU time."""

import time
from dataclasses import replace

import torch

import diffperf
from benchmarks.classifier import Classifier
from benchmarks.meters import measure_peak_bytes
from diffperf.data.batches import open_batches
from diffperf.data.sources import open_dataset
from diffperf.evaluation.scorer import Scorer
from diffperf.networks import UNet
from diffperf.objectives import IMM

CPU, NFES, DDPM = torch.device("cpu"), (1, 2, 4), "google/ddpm-cifar10-32"
OBJECTIVE = IMM(k=10, a=1, b=4, second_time="stride", time_scale=1.0, sigma_data=0.5)


def _create_trainer(network, objective=OBJECTIVE, *, optimizer="adam", lr=1e-3, warmup_steps=20, teacher=False):
    settings = {"lr": lr, "warmup_steps": warmup_steps, "clip_grad_norm": 1.0, "seed": 0}
    return diffperf.Trainer(network, objective, optimizer=optimizer, teacher=teacher, **settings)


def _train_for_seconds(trainer, dataset, seconds, batch_size):
    start = time.process_time()
    with open_batches(dataset, batch_size=batch_size, seed=0, first=0, device=CPU, workers=1) as stream:
        while time.process_time() - start < seconds:
            trainer.step(next(stream).x0)
    return {"seconds": round(time.process_time() - start) if seconds else 0, "steps": trainer.steps}


def _compute_distances(sample, compute_distance, shape, sample_count, nfes=NFES):
    parts = torch.randn(sample_count, *shape, generator=torch.Generator().manual_seed(0)).split(50)
    return {"distances": {each: compute_distance(torch.cat([sample(part, each) for part in parts])) for each in nfes}}


def benchmark_small_unet(run, dataset, seconds, sample_count):
    """Distil a TD run on `dataset` for `seconds`, and score it by a classifier's features."""
    source, compute_distance = diffperf.load(run, device="cpu"), Classifier(dataset).compute_distance

    def sample_heun(noise, nfe):
        return diffperf.samplers.heun(source.network, noise, (nfe + 1) // 2)

    def measure_row(trainer, seconds):
        return _train_for_seconds(trainer, dataset, seconds, 32) | _compute_distances(
            trainer.sample, compute_distance, dataset.shape, sample_count
        )

    untrained_unet = UNet(
        dataset.shape, channels=16, multipliers=(1, 2, 4), blocks=1, second_time="stride", time_scale=1
    )
    return {
        "source": _compute_distances(sample_heun, compute_distance, dataset.shape, sample_count, [35]),
        "untrained": measure_row(_create_trainer(diffperf.convert(source.network, "edm", OBJECTIVE)), 0),
        "data": measure_row(_create_trainer(diffperf.convert(source.network, "edm", OBJECTIVE)), seconds),
        "teacher": measure_row(
            _create_trainer(diffperf.convert(source.network, "edm", OBJECTIVE), teacher=True), seconds
        ),
        # Training from scratch also gets the CPU time of the pretraining.
        "nothing": measure_row(
            _create_trainer(untrained_unet, optimizer="muon", lr=5e-3, warmup_steps=100), seconds * 390 / 90
        ),
    }


def benchmark_start_time(data_directory, output_directory, seconds, sample_count):
    """Distil google/ddpm-cifar10-32 briefly, and score sampling from t = 0.994 and from t = 0.9 by FD-DINOv2."""
    from diffusers import DDIMScheduler, UNet2DModel

    unet, scheduler = UNet2DModel.from_pretrained(DDPM, use_safetensors=True), DDIMScheduler.from_pretrained(DDPM)
    diffperf.patch(unet)
    features, test = "dinov2:facebook/dinov2-small", open_dataset(str(data_directory / "test"))
    scorer = Scorer(features, test, CPU, reference_count=2 * sample_count, batch_size=8)

    def score_sampler(sample, nfes=NFES):
        return _compute_distances(
            sample, lambda x: scorer.score([x.numpy()])["distance"], (3, 32, 32), sample_count, nfes
        )

    @torch.no_grad()
    def sample_ddim(x, nfe):
        scheduler.set_timesteps(nfe)
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
        return x

    objectives = (replace(OBJECTIVE, particles=1, t_max=t_max) for t_max in (0.994, 0.9))
    high_start, low_start = (
        _create_trainer(diffperf.convert(unet, scheduler, o), o, lr=1e-4, teacher=True) for o in objectives
    )
    rows = {"source": score_sampler(sample_ddim, [8]), "untrained": score_sampler(high_start.sample, [4])}
    rows["before any training, from t = 0.9"] = score_sampler(low_start.sample, [4])
    cost = _train_for_seconds(high_start, open_dataset(str(data_directory / "train")), seconds, 4)
    high_start.save(output_directory / "trained.safetensors")
    low_start.load(output_directory / "trained.safetensors")
    return rows | {
        "teacher": cost | score_sampler(high_start.sample),
        "with the teacher, from t = 0.9": cost | score_sampler(low_start.sample),
    }


def measure_peak_memory(layer_count):
    """Return torch's peak memory, from building a DiT to the end of a step with a teacher."""
    from diffusers import DDPMScheduler, DiTTransformer2DModel

    def measure_row(dtype, lora):
        def run_step():
            with torch.device("meta"):
                model = DiTTransformer2DModel(12, 64, out_channels=8, num_layers=layer_count, sample_size=16)
            model = model.to(dtype).to_empty(device=CPU)
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data.fill_(1e-3)
            network = diffperf.convert(model, DDPMScheduler(), IMM(), lora=lora)
            del model
            counts["trained"] = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
            trainer = diffperf.Trainer(network, IMM(), optimizer="adam", teacher=True)
            trainer.step(torch.randn(4, 4, 16, 16), class_labels=torch.arange(4))

        counts = {}
        return {"peak_bytes": measure_peak_bytes(run_step, CPU)} | counts

    return {
        "full": measure_row(torch.float32, None),
        "lora": measure_row(torch.float32, 16),
        "lora-bf16": measure_row(torch.bfloat16, 16),
    }
