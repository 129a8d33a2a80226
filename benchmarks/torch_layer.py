"""What one would otherwise run to try a layer: the yardstick for `conv` and `check`."""

import torch

layer = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False).cuda().half()
data = torch.randn(32, 64, 56, 56, dtype=torch.half, device="cuda", requires_grad=True)
output = layer(data)
output.backward(torch.randn_like(output))
torch.cuda.synchronize()
