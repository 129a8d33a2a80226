"""A program that compiles a model in four ways, each with a batch size of its own.

On a CPU it has nothing but plain convolutions, so that Inductor need not build any C++.
"""

from tests.support.programs import line_of

PROGRAM = """
    import torch._inductor.config
    from torch.nn.attention import SDPBackend, sdpa_kernel
    torch._inductor.config.layout_optimization = on_gpu = torch.cuda.is_available()
    device, dtype, side = ("cuda", torch.bfloat16, 64) if on_gpu else ("cpu", torch.float32, 4)
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x).relu() if on_gpu else x
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(200, 200, 3, padding=1), nn.Conv2d(200, 200, 3, padding=1)
            self.attention = Attention()
            if on_gpu:
                nn.utils.parametrizations.weight_norm(self.second)
        def forward(self, x):
            x = self.first(x)
            return self.attention(self.second(x).contiguous())
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])
        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x
    def by_blocks(net):
        for block in net.blocks:
            block.compile()
        return net
    def as_a_function(net):
        return torch.compile(lambda x: net(x))
    def split_by_ddp(net):
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        return torch.compile(nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1))
    for batch, way in enumerate((torch.compile, by_blocks, as_a_function, split_by_ddp), start=2):
        torch.compiler.reset()
        net = way(Net().to(device))
        x = torch.randn(batch, 200, side, side, device=device, dtype=dtype, requires_grad=True)
        with torch.autocast(device, dtype, enabled=on_gpu), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            net(x)
"""


def layers_of(path, **calls):
    """The modules of each block that have these names, with the lines that hold these texts."""
    return {(f"blocks.{block}.{name}", line_of(path, call)) for block in (0, 1) for name, call in calls.items()}
