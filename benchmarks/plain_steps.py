"""The training step in stock PyTorch. It draws its times and noise in the order in which diffperf does."""

import copy
import math
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import baselines
from benchmarks.plain_networks import BLOCKS, GroupNorm
from diffperf.objectives import draw_imm_times, draw_td_pair, shared_dropout
from diffperf.optim import hidden_weights
from diffperf.runtime.precision import autocast, set_matmul_precision
from diffperf.training.randomness import get_default_generators, use_generator_state

compile_static = partial(torch.compile, fullgraph=True, dynamic=False)


class PlainMuon:
    """The published iteration, with the matrices of each shape in one batch."""

    def __init__(self, weights, lr, momentum=0.95, dtype=None):
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.flatten(1).shape].append(weight)
        self.groups, self.lr, self.momentum, self.dtype = groups, lr, momentum, dtype
        self.momenta = [group[0].new_zeros(len(group), *shape) for shape, group in groups.items()]

    def updates(self, gradients):
        found = []
        for gradient, momentum in zip(map(torch.stack, gradients), self.momenta, strict=True):
            momentum.lerp_(gradient, 1 - self.momentum)
            x, is_tall = gradient.lerp(momentum, self.momentum), gradient.shape[1] > gradient.shape[2]
            x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)).to(self.dtype or x.dtype)
            x = x.mT if is_tall else x
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            found.append(x.mT if is_tall else x)
        return found

    @torch.no_grad()
    def step(self):
        def matrix(tensor, shape):  # A view in either layout, as the order of the columns does not matter.
            return tensor.as_strided(shape, (shape[1], 1))

        gradients = [[matrix(weight.grad, shape) for weight in group] for shape, group in self.groups.items()]
        for (shape, group), update in zip(self.groups.items(), self.updates(gradients), strict=True):
            rate = self.lr * 0.2 * math.sqrt(max(shape))
            torch._foreach_sub_([matrix(weight, shape) for weight in group], update.unbind(), alpha=rate)


class PlainStep:
    """With torch's fused Adam and gradient scaler, and averages by foreach.

    With `two_passes`, MeanFlow takes its tangent without gradients, and its value from an ordinary pass.
    """

    def __init__(self, network, objective, lr, precisions, *, muon=False, graphed=False, two_passes=False):
        self.network, self.objective, self.two_passes = network, objective, two_passes
        self.precision, self.target_precision = precisions
        self.weights, self.loss = list(network.parameters()), getattr(baselines, f"{objective}_loss")
        hidden, device = hidden_weights(network) if muon else [], self.weights[0].device
        self.muon = PlainMuon(map(network.get_parameter, hidden), lr)
        others = [weight for name, weight in network.named_parameters() if name not in hidden]
        self.adam = torch.optim.Adam(others, lr, fused=True, capturable=graphed)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        self.averages = [([weight.detach().clone() for weight in self.weights], 0.9999)]
        self.target, self.target_has_gradients = network, False
        if objective == "td":
            self.target = copy.deepcopy(network).eval().requires_grad_(False)
            self.averages.append((list(self.target.parameters()), 0.999))
        # A CUDA graph cannot rewind a generator. Two that are seeded alike give IMM's passes the same masks.
        twins = 2 if graphed and objective == "imm" else 0
        self.generators = [torch.Generator(device).manual_seed(1) for _ in range(twins)]
        if objective == "meanflow" and torch.__version__ < "2.14":  # which has no tangent of a channels-last norm
            self._write_out_norms()

    def _write_out_norms(self):
        for norm in (module for module in self.network.modules() if isinstance(module, GroupNorm)):
            norm.forward = norm.written_out

    def compile(self, scope):
        """`scope` is "network", "blocks", or "body", which is one graph that serves EDM, TD and IMM alike."""
        self.loss = compile_static(self.loss)
        if self.muon.groups:
            self.muon.updates = compile_static(self.muon.updates)
        if self.objective == "meanflow":  # The transform must be inside what is compiled.
            self._with_tangent, self._value = compile_static(self._with_tangent), compile_static(self._value)
            self._write_out_norms()
        elif scope == "body":  # IMM's passes must draw the same masks, so both take this graph.
            self.network.body, self.target_has_gradients = (
                compile_static(self.network.body),
                self.target is self.network,
            )
        else:
            networks = {self.network, self.target}
            blocks = [module for network in networks for module in network.modules() if isinstance(module, BLOCKS)]
            for module in networks if scope == "network" else blocks:
                module.compile(fullgraph=True, dynamic=False)

    def _masks(self, device, *, is_target):
        if self.generators:
            return use_generator_state(get_default_generators(device)[-1], self.generators[is_target])
        return shared_dropout(device) if is_target and self.objective == "imm" else nullcontext()

    def _value(self, inputs, labels):
        return self.network(*inputs, labels=labels)

    def _with_tangent(self, inputs, tangents, labels):
        output, tangent = torch.func.jvp(lambda *inputs: self.network(*inputs, labels=labels), inputs, tangents)
        return output, tangent.detach()  # Here, so that the compiler builds no backward pass for the tangent.

    def __call__(self, x0, labels=None):
        def student(*inputs, tangents=None):
            with self._masks(x0.device, is_target=False), autocast(self.precision, x0.device):
                if tangents is None:
                    return self.network(*inputs, labels=labels)
                with sdpa_kernel(SDPBackend.MATH), torch.set_grad_enabled(not self.two_passes):
                    output, tangent = self._with_tangent(inputs, tangents, labels)
                return self._value(inputs, labels) if self.two_passes else output, tangent

        @torch.set_grad_enabled(self.target_has_gradients)
        def target(*inputs):
            with self._masks(x0.device, is_target=True), autocast(self.target_precision, x0.device):
                return self.target(*inputs, labels=labels).detach()

        with set_matmul_precision(self.precision) if x0.is_cuda else nullcontext():
            loss = self.loss(*getattr(self, f"_{self.objective}")(x0, student, target)).mean()
            self.scaler.scale(loss).backward()
        self.muon.step()
        self.scaler.step(self.adam)
        self.scaler.update()
        with torch.no_grad():
            for average, decay in self.averages:
                torch._foreach_lerp_(average, self.weights, 1 - decay)
        for weight in self.weights:
            weight.grad = None
        return loss.detach()

    def _edm(self, x0, student, target):
        sigma = x0.new_empty(len(x0)).normal_(-1.2, 1.2).exp()
        x, x_in = baselines.edm_input(x0, torch.randn_like(x0), sigma)
        return student(x_in, sigma.log() / 4), x0, x, sigma

    def _td(self, x0, student, target):
        def inputs(x, sigma):
            return x * (sigma**2 + baselines.SIGMA_DATA**2).rsqrt()[:, None, None, None], sigma.log() / 4

        sigma = x0.new_empty(len(x0)).normal_(-1.2, 1.2).exp()
        x, x_target, sigma_target = draw_td_pair(x0, sigma)
        f_target = target(*inputs(x_target, sigma_target))
        return student(*inputs(x, sigma)), f_target, x0, x, x_target, sigma

    def _imm(self, x0, student, target):
        def inputs(start):
            start, end = start.repeat_interleave(4), s.repeat_interleave(4)
            mix = start.float()[:, None, None, None]
            return torch.lerp(x0, noise, mix) / (baselines.SIGMA_DATA * torch.hypot(1 - mix, mix)), start, end

        min_gap = 1e-4 if self.precision == "fp16" else 0.0
        t, r, s = draw_imm_times(len(x0) // 4, t_min=0.006, min_gap=min_gap, device=x0.device)
        noise = torch.empty_like(x0).normal_(std=baselines.SIGMA_DATA)
        f_target = target(*inputs(r))
        return student(*inputs(t)), f_target, x0, noise, t, r, s, 2, 2

    def _meanflow(self, x0, student, target):
        first, second = torch.randn(2, len(x0), dtype=torch.float64, device=x0.device)
        t, r = (1.6 * first - 0.6).sigmoid(), (1.6 * second - 4).sigmoid()
        t, r = t.float(), torch.where(torch.rand_like(t) < 0.25, t, r.minimum(t)).float()
        noise = torch.randn_like(x0)
        x, v = torch.lerp(x0, noise, t[:, None, None, None]), noise - x0
        u, u_dot = student(x, t, r, tangents=(v, torch.ones_like(t), torch.zeros_like(r)))
        return u, u_dot, v, t, r
