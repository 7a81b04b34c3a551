"""An ordinary PyTorch program. It prints what it saw as JSON, then computes until it is killed."""

import json

import torch

PIECE = 100 << 20


def fill():
    held = []
    try:
        while len(held) < 100:
            held.append(torch.empty(PIECE, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError as error:
        return len(held) * PIECE, str(error)
    return len(held) * PIECE, None


def main():
    small = torch.empty(100, device="cuda").fill_(0)
    granted, error = fill()
    torch.empty(granted - PIECE, dtype=torch.uint8, device="cuda")  # the freed pieces, as one
    seen = {
        "cards": torch.cuda.device_count(),
        "totals": [torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory],
        "backend": torch.cuda.get_allocator_backend(),
        "granted": granted,
        "error": error,
    }
    print(json.dumps(seen), flush=True)
    while True:
        small.fill_(1)


main()
