"""Other libraries' image models train under patch_sdpa as they do on PyTorch's attention."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close

from calls import normal
from maskwise.torch import patch_sdpa

STEPS = 3


def assert_trains_alike(model, loss_of, calls_in_a_step):
    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(STEPS):
            optimizer.zero_grad()
            losses.append(loss_of(model))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses), {name: x.grad for name, x in model.named_parameters()}

    with torch.no_grad():
        for parameter in model.parameters():  # As initialised, every query attends evenly.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    wanted = train(copy.deepcopy(model))
    with patch_sdpa() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "maskwise")
        found = train(model)
    assert (patch.calls, patch.left) == (STEPS * calls_in_a_step, {})
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    assert found[0][-1] < found[0][0]


def test_a_diffusers_transformer_with_padded_prompts():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16}
    model = diffusers.PixArtTransformer2DModel(
        **sizes, out_channels=4, num_layers=2, sample_size=8, caption_channels=12
    )
    images, noise, prompts = normal(2, 4, 8, 8), normal(2, 4, 8, 8, seed=1), normal(2, 7, 12)
    is_real = (torch.arange(7) < torch.tensor([[7], [3]])).float()

    def loss_of(model):
        conditions = {"resolution": None, "aspect_ratio": None}
        arguments = images, prompts, torch.tensor([10, 500]), conditions
        return (model(*arguments, encoder_attention_mask=is_real).sample - noise).square().mean()

    assert_trains_alike(model, loss_of, calls_in_a_step=4)


def test_a_timm_swin_with_shifted_windows_and_a_learned_bias():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 8}
    model = timm.models.SwinTransformer(
        **sizes, depths=(2, 2), num_heads=(2, 4), num_classes=5, drop_path_rate=0.0
    )
    for module in model.modules():
        if hasattr(module, "fused_attn"):  # As TIMM_FUSED_ATTN=2 does. Swin's is off by default.
            module.fused_attn = True
    images, labels = normal(2, 3, 32, 32), torch.tensor([1, 4])

    def loss_of(model):
        return torch.nn.functional.cross_entropy(model(images), labels)

    assert_trains_alike(model, loss_of, calls_in_a_step=4)
