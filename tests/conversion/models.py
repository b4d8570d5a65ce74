"""Small pretrained-looking models, and DDIM written out for them."""

import math

import diffusers
import torch
from torch import nn

from diffperf.objectives import MeanFlow
from diffperf.reference.schedules import compute_alpha_sigma, compute_flow_map_coefficients

BATCH = 4
STABLE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 16))
        self.first, self.goal, self.last = nn.Linear(6, 16), nn.Linear(2, 16), nn.Linear(16, 6)

    def forward(self, x, t, goal):
        return self.last((self.first(x.flatten(1)) + self.time(t[:, None]) + self.goal(goal)).tanh()).view_as(x)


def policy():
    torch.manual_seed(0)
    return Policy(), torch.randn(BATCH, 3, 2), {"goal": torch.randn(BATCH, 2)}


def unet(**settings):
    sizes = {"sample_size": 4, "in_channels": 1, "out_channels": 1, "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(**sizes | blocks | settings)


def build_model(name, batch=BATCH):
    """Return a diffusers model in evaluation mode, a batch for it, and its conditions."""
    torch.manual_seed(0)
    text = {"encoder_hidden_states": torch.randn(batch, 3, 8)}
    pooled = text | {"pooled_projections": torch.randn(batch, 8)}
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
    joint = {"joint_attention_dim": 8, "pooled_projection_dim": 8, **heads}
    x = torch.randn(batch, 1, 4, 4)
    if name == "policy":
        model, x, conditions = Policy(), torch.randn(batch, 3, 2), {"goal": torch.randn(batch, 2)}
    elif name == "unet":
        model, conditions = unet(), {}
    elif name == "learned":
        model, conditions = unet(time_embedding_type="learned", num_train_timesteps=1000), {}
    elif name == "text":
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
        sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 8, "attention_head_dim": 2}
        model, conditions = diffusers.UNet2DConditionModel(4, 1, 1, layers_per_block=1, **blocks, **sizes), text
    elif name == "dit":
        sizes = {"in_channels": 1, "out_channels": 2, "sample_size": 4, "num_embeds_ada_norm": 1000}
        model, conditions = diffusers.DiTTransformer2DModel(**heads, **sizes), {"class_labels": torch.arange(batch)}
    elif name == "sd3":
        sizes = {"sample_size": 4, "in_channels": 1, "out_channels": 1, "caption_projection_dim": 16}
        model, conditions = diffusers.SD3Transformer2DModel(**joint, **sizes), pooled
    elif name == "wan":
        sizes = {"in_channels": 1, "out_channels": 1, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}
        model, x, conditions = diffusers.WanTransformer3DModel(**heads, **sizes), torch.randn(batch, 1, 2, 4, 4), text
    else:
        model = diffusers.FluxTransformer2DModel(in_channels=4, num_single_layers=1, axes_dims_rope=(2, 2, 4), **joint)
        x, conditions = torch.randn(batch, 5, 4), pooled | {"img_ids": torch.rand(5, 3), "txt_ids": torch.zeros(3, 3)}
    return model.eval(), x, conditions


def build_scheduler(name):
    return (
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
        if name in ("sd3", "flux", "wan")
        else diffusers.DDPMScheduler()
    )


def take_converted_step(network, x, level, lower, **conditions):
    """Take x = x0 + σ ε from one level to a lower one, by the flow map of the network's objective."""
    objective = network.objective
    sigma_data, levels = objective.data_std, torch.tensor([level, lower], dtype=torch.float64)
    if isinstance(objective, MeanFlow):
        gain = 0.5 / sigma_data
        t, s = gain * levels / (1 + gain * levels)
        z = (1 - t) * gain * x
        return (z - (t - s) * network(z, t.expand(len(x)), s.expand(len(x)), **conditions)) / ((1 - s) * gain)
    eta, schedule = levels / sigma_data, objective.schedule
    t, s = eta / (1 + eta) if schedule == "fm" else eta.atan() * 2 / math.pi
    alpha, sigma = compute_alpha_sigma(t, schedule)
    f = network(alpha * x / (sigma_data * alpha.hypot(sigma)), t.expand(len(x)), s.expand(len(x)), **conditions)
    c_skip, c_out = compute_flow_map_coefficients(s, t, schedule, objective.parameterization, sigma_data)
    return (c_skip * alpha * x + c_out * f) / compute_alpha_sigma(s, schedule)[0]


@torch.no_grad()
def perturb_weights(network):
    """Add noise to every trainable parameter, as training would."""
    torch.manual_seed(1)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return network


def make_times(count=BATCH):
    return torch.linspace(0.3, 0.9, count, dtype=torch.float64), torch.full((count,), 0.1, dtype=torch.float64)
