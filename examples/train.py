"""A small training step that fails inside cuDNN's attention on an H100. Run `cudnndiag run -- python train.py`."""

import torch
from torch import nn
from torch.nn import functional


class WindowAttention(nn.Module):
    """Each window of 4 by 4 pixels attends to itself, so the windows of all images form one large batch."""

    def forward(self, x):
        windows = functional.pixel_unshuffle(x, 4).unflatten(1, (-1, 16)).permute(0, 3, 4, 2, 1)
        q = windows.flatten(0, 2).unsqueeze(1).contiguous()
        return functional.scaled_dot_product_attention(q, q, q)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.attention = WindowAttention()

    def forward(self, images):
        return self.attention(self.stem(images))


model = Net().cuda().half()
images = torch.randn(8, 3, 384, 384, device="cuda").half()
loss = model(images).float().square().mean()
loss.backward()
print(f"loss {loss.item():.3f}")
