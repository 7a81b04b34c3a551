import json
import os

import torch
import triton
import triton.language as tl


@triton.jit
def double(numbers, block: tl.constexpr):
    places = numbers + tl.program_id(0) * block + tl.arange(0, block)
    tl.store(places, tl.load(places) * 2)


numbers, results = torch.arange(4096.0, device=os.environ["DEVICE"]), []
for _ in range(10):
    double[(4,)](numbers, 1024)
    results.append(numbers.sum().item())
total = torch.cuda.mem_get_info()[1] if numbers.is_cuda else None
print(json.dumps({"results": results, "total": total}))
