"""Distil a small text-to-image pipeline into a 4-step LoRA, and score it through the stock pipeline.

Every stage is limited by CPU time and stores its result in a working directory, so an interrupted run continues.
"""

import json
import time
from functools import partial

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline
from safetensors.torch import load_file, save_file

import diffperf
from benchmarks import fashion_pipeline as fashion
from benchmarks.classifier import Classifier
from benchmarks.dinov2 import DinoScorer
from diffperf.objectives import IMM
from diffperf.pipelines import adapt_pipeline
from diffperf.runs.text_to_image import save_prompt_grid
from diffperf.runtime.files import write_atomically, write_directory_atomically

STEP_COUNT, LORA_RANK, GUIDANCE, CHUNK_SIZE = 4, 16, 1.5, 100


def load_pretrained(directory, dataset, seed, cpu_seconds, image_count):
    """Return the pipeline of `seed` and the latents of the first images. The seeds share one VAE."""
    if not (directory / "vae").exists():
        torch.manual_seed(0)
        with write_directory_atomically(directory / "vae") as partial_directory:
            fashion.train_vae(dataset, cpu_seconds / 7).save_pretrained(partial_directory)
    vae, latents_path = AutoencoderKL.from_pretrained(directory / "vae"), directory / "latents.safetensors"
    if not latents_path.exists():
        with write_atomically(latents_path) as partial_path:
            save_file(fashion.encode_dataset(vae, dataset, image_count), partial_path)
    encoded, pipeline_directory = load_file(latents_path), directory / f"pretrained-{seed}"
    if not pipeline_directory.exists():
        torch.manual_seed(seed)
        fashion.pretrain_pipeline(pipeline := fashion.create_pipeline(vae), encoded, cpu_seconds)
        with write_directory_atomically(pipeline_directory) as partial_directory:
            pipeline.save_pretrained(partial_directory)
    pipeline = StableDiffusionPipeline.from_pretrained(pipeline_directory)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, encoded


def train_network(network, pipeline, encoded, seed, cpu_seconds, guidance=1.0):
    """Train with the defaults of a conversion, and return the trainer."""
    torch.manual_seed(seed)
    embeddings = fashion.encode_captions(pipeline)
    teacher = {"teacher": True, "guidance": guidance, "unconditional": {"encoder_hidden_states": embeddings[-1:]}}
    trainer = diffperf.Trainer(network, IMM(), **teacher if guidance != 1 else {})
    start = time.process_time()
    while time.process_time() - start < cpu_seconds:
        latents, captions = fashion.sample_batch(encoded)
        trainer.step(latents, encoder_hidden_states=embeddings[captions])
    return trainer


def sample_stock(pipeline, noise, prompts, step_count):
    options = {"num_inference_steps": step_count, "guidance_scale": 1.0, "output_type": "pt"}
    return pipeline(prompts, latents=noise, **options).images * 2 - 1


def prepare_pretrained(pipeline, step_count, spacing, *_):
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, timestep_spacing=spacing)
    return partial(sample_stock, pipeline, step_count=step_count), 0


def prepare_lora(pipeline, guidance, output_directory, *training):
    """Distil with one time input, and load the saved files into the stock pipeline."""
    scheduler = adapt_pipeline(pipeline).create_scheduler(STEP_COUNT)
    network = diffperf.convert(pipeline.unet, scheduler, IMM(), lora=LORA_RANK, num_inference_steps=STEP_COUNT)
    trainer = train_network(network, pipeline, *training, guidance)
    trainer.average.save_lora_weights(output_directory)
    pipeline.load_lora_weights(output_directory)
    pipeline.scheduler = DDIMScheduler.from_pretrained(output_directory)
    return partial(sample_stock, pipeline, step_count=STEP_COUNT), trainer.steps


def prepare_two_times(pipeline, _, *training):
    """Distil with a second time input. The grid starts at the last timestep too, which scores better than 0.9."""
    network = diffperf.convert(pipeline.unet, pipeline.scheduler, IMM(t_max=0.99), lora=LORA_RANK)
    trainer, adapter = train_network(network, pipeline, *training), adapt_pipeline(pipeline)

    def sample_images(noise, prompts):
        latents = trainer.sample(noise, STEP_COUNT, **adapter.encode_prompts(prompts))
        return pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample.clamp(-1, 1)

    return sample_images, trainer.steps


# Each variant's function returns a sampler of images, and the number of training steps.
VARIANTS = {
    "pretrained, 8 steps": (prepare_pretrained, 8, "leading"),
    "pretrained, 8 trailing steps": (prepare_pretrained, 8, "trailing"),
    "pretrained, 4 trailing steps": (prepare_pretrained, 4, "trailing"),
    "LoRA, 4 steps": (prepare_lora, 1.0),
    "LoRA with CFG from the teacher, 4 steps": (prepare_lora, GUIDANCE),
    "two times, 4 steps": (prepare_two_times,),
}


def generate_variant(directory, dataset, name, seed, cpu_seconds, sample_count):
    """Return the images and the training steps of a variant, which distils for a third of `cpu_seconds`."""
    path = directory / f"{name}, seed {seed}.safetensors"
    if not path.exists():
        pipeline, encoded = load_pretrained(directory, dataset, seed, cpu_seconds, 10 * sample_count)
        prepare, *options = VARIANTS[name]
        sample_images, steps = prepare(pipeline, *options, path.with_suffix(""), encoded, seed, cpu_seconds / 3)
        noise = torch.randn(sample_count, 4, 8, 8, generator=torch.Generator().manual_seed(seed))
        prompts = [fashion.CAPTIONS[index % len(fashion.CAPTIONS)] for index in range(sample_count)]
        chunks = [slice(start, start + CHUNK_SIZE) for start in range(0, sample_count, CHUNK_SIZE)]
        with torch.no_grad(), write_atomically(path) as partial_path:
            images = torch.cat([sample_images(noise[chunk], prompts[chunk]) for chunk in chunks])
            save_file({"images": images.contiguous(), "steps": torch.tensor(steps)}, partial_path)
    stored = load_file(path)
    return stored["images"], int(stored["steps"])


def run_benchmark(directory, dataset, cpu_seconds, sample_count, seeds=(0, 1)):
    """Return each variant's scores for each seed, and write the first seed's samples to `directory`/samples.png."""
    classifier, labels = Classifier(dataset), torch.arange(sample_count) % len(fashion.CLASS_NAMES)
    dino = DinoScorer(fashion.read_images(dataset, range(len(dataset) - sample_count, len(dataset))))
    results, previews = {}, {}
    for name in VARIANTS:
        for seed in seeds:
            images, steps = generate_variant(directory, dataset, name, seed, cpu_seconds, sample_count)
            previews.setdefault(name, images[: len(fashion.CLASS_NAMES)])
            if not (path := directory / f"{name}, seed {seed}.json").exists():
                grey = images.mean(dim=1, keepdim=True)
                accuracy = (classifier.network(grey).argmax(dim=1) == labels).double().mean().item()
                scores = {"distance": classifier.compute_distance(grey), "dinov2": dino.compute_distance(images)}
                path.write_text(json.dumps(scores | {"accuracy": accuracy, "steps": steps}))
            results.setdefault(name, []).append(json.loads(path.read_bytes()))
    save_prompt_grid(previews, fashion.CAPTIONS[: len(fashion.CLASS_NAMES)], directory / "samples.png")
    return results
