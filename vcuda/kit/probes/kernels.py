"""The kit's own GPU code. The simulated card runs none of it."""

# Each block's first warp reads the card's clock for `duration` ns, while its other warps wait and
# so stay on the card. The very first thread writes a (start, length) pair at `gaps` whenever two
# readings are over `least` ns apart: the context was switched out between them.
WATCH_PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry watch(.param .u64 gaps, .param .u64 room, .param .u64 duration, .param .u64 least) {
    .reg .pred %rests, %writes, %found, %more;
    .reg .b32 %thread, %block;
    .reg .u64 %at, %full, %least, %end, %last, %now, %gap;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    setp.ge.u32 %rests, %thread, 32;
    @%rests bra done;
    or.b32 %thread, %thread, %block;
    setp.eq.u32 %writes, %thread, 0;
    ld.param.u64 %at, [gaps];
    cvta.to.global.u64 %at, %at;
    ld.param.u64 %full, [room];
    add.u64 %full, %full, %at;
    ld.param.u64 %least, [least];
    ld.param.u64 %end, [duration];
    mov.u64 %last, %globaltimer;
    add.u64 %end, %end, %last;
again:
    .pragma "nounroll";
    mov.u64 %now, %globaltimer;
    sub.u64 %gap, %now, %last;
    setp.gt.and.s64 %found, %gap, %least, %writes;
    setp.lt.and.u64 %found, %at, %full, %found;
    @%found st.global.v2.u64 [%at], {%last, %gap};
    @%found add.u64 %at, %at, 16;
    mov.u64 %last, %now;
    setp.lt.u64 %more, %now, %end;
    @%more bra again;
done:
    bar.sync 0;
    ret;
}
"""

BIG_GLOBAL_BYTES = 256 << 20
BIG_GLOBAL_PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .global .b8 big[{BIG_GLOBAL_BYTES}];
""".encode()

# For nvcc, which links the runtime statically, as most programs have it.
RUNTIME_SOURCE = f"""
__device__ char big[{BIG_GLOBAL_BYTES}];
__global__ void touch(int place) {{ big[place] = 1; }}

extern "C" int make_context() {{ return cudaFree(0); }}

extern "C" int allocate(size_t size) {{
    void *address;
    cudaMalloc(&address, size);
    return cudaGetLastError(); // which clears it, or the next launch would seem to have failed
}}

extern "C" int launch(int count) {{
    for (int place = 0; place < count; place++)
        touch<<<1, 1>>>(place);
    cudaError_t error = cudaGetLastError();
    return error ? error : cudaDeviceSynchronize();
}}
"""


def unseen_ptx(number: int, kernels: int = 20) -> bytes:
    """A module that differs for each number, so that the driver has to compile it."""
    body = "{ .reg .u64 %to; ld.param.u64 %to, [to]; st.u64 [%to], %to; ret; }"
    entries = (f".visible .entry k{number}_{n}(.param .u64 to) {body}" for n in range(kernels))
    return "\n".join([".version 6.0", ".target sm_50", ".address_size 64", *entries, ""]).encode()
