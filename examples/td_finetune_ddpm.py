"""Fine-tune a diffusers DDPM with the k-step TD loss, on the noise levels of its own scheduler.

python examples/td_finetune_ddpm.py images.npy tuned-ddpm    # uint8 images, (N, 3, 32, 32) for the default model
"""

import argparse
import copy

import numpy as np
import torch
from diffusers import DDPMPipeline
from torch import Tensor, nn

import diffperf
from diffperf import objectives, ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images")
parser.add_argument("out")
parser.add_argument("--model", default="google/ddpm-cifar10-32")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--span", type=int, default=20, help="k, in steps of the scheduler")
parser.add_argument("--lam", type=float, default=0.5)
parser.add_argument("--lr", type=float, default=1e-5)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
images = np.load(args.images, mmap_mode="r")
pipeline = DDPMPipeline.from_pretrained(args.model, use_safetensors=True).to(device)
unet, scheduler = pipeline.unet.train(), pipeline.scheduler
if images.dtype != np.uint8 or scheduler.config.prediction_type != "epsilon":
    parser.error("this example needs uint8 images, and a model that predicts the noise")
diffperf.patch(unet)
target = copy.deepcopy(unet).eval().requires_grad_(False)
optimizer = torch.optim.Adam(unet.parameters(), args.lr)

# Entry t + 1 belongs to the scheduler's timestep t, and entry 0 to the data.
alpha_bar = torch.cat([torch.ones(1), scheduler.alphas_cumprod]).to(device, torch.float64)
alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
gain, _ = objectives.posterior_coefficients(alpha[1:], sigma[1:], alpha[:-1], sigma[:-1])
c_out = (sigma / alpha)[1:]  # How far the denoised image moves with the predicted noise.


def column(values: Tensor) -> Tensor:
    return values.float()[:, None, None, None]


def denoise(network: nn.Module, x: Tensor, t: Tensor) -> Tensor:
    return x / column(alpha[t + 1]) - column(c_out[t]) * network(x, t).sample


torch.manual_seed(0)
for step in range(1, args.steps + 1):
    x0 = torch.from_numpy(images[torch.randint(len(images), (args.batch_size,)).numpy()]).to(device) / 127.5 - 1
    t = torch.randint(len(gain), (len(x0),), device=device)
    bootstraps = t >= args.span
    earlier = torch.where(bootstraps, t - args.span, t)
    x_earlier = scheduler.add_noise(x0, torch.randn_like(x0), earlier)
    kept = alpha_bar[t + 1] / alpha_bar[earlier + 1]
    x = column(kept.sqrt()) * x_earlier + column((1 - kept).sqrt()) * torch.randn_like(x0)

    d, d_target = denoise(unet, x, t), denoise(target, x_earlier, earlier)
    gain_target = gain[earlier] * bootstraps  # Without a target, the weighted TD term is DDPM's loss.
    weight = 1 / ((gain[t] * c_out[t]) ** 2 + (gain_target * c_out[earlier]) ** 2)
    td = ops.td_residual(d, d_target, x0, gain[t], gain_target, weight)
    ddpm = ops.td_residual(d, d_target, x0, 1 / c_out[t], 0.0, 1.0)
    (td + args.lam * ddpm).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    for average, parameter in zip(target.parameters(), unet.parameters(), strict=True):
        average.lerp_(parameter.detach(), 1 - 0.999)
    print(f"step {step}: TD {td.mean():.4f}, DDPM {ddpm.mean():.4f}")

pipeline.save_pretrained(args.out)
