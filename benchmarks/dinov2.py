"""A cheap second score for small images: the Fréchet distance of DINOv2-small's features at 56×56."""

import torch
from torch.nn.functional import interpolate

from diffperf.evaluation.frechet import compute_frechet_distance, compute_statistics

MODEL, RESOLUTION = "facebook/dinov2-small", 56
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class DinoScorer:
    """Images are (n, 3, height, width) in [-1, 1]. The scores do not compare with FD-DINOv2 at 224×224."""

    def __init__(self, reference_images):
        from transformers import AutoModel

        self.model = AutoModel.from_pretrained(MODEL, use_safetensors=True).eval()
        self.reference = self._fit_features(reference_images)

    @torch.no_grad()
    def _fit_features(self, images):
        resized = (interpolate(batch, RESOLUTION, mode="bicubic").clamp(-1, 1) for batch in images.split(100))
        return compute_statistics(
            self.model(((x + 1) / 2 - IMAGENET_MEAN) / IMAGENET_STD).pooler_output for x in resized
        )

    def compute_distance(self, images):
        return compute_frechet_distance(self._fit_features(images), self.reference)
