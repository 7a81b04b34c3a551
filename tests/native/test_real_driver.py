"""Against NVIDIA's own libcuda and libcudart. With no card they get as far as cuInit."""

import ctypes
import os
import re
import subprocess
from importlib.metadata import distribution

import pytest

from tests.native.addresses import look_up_all, owner, plain_name
from tests.native.programs import compile_c, symbols
from vcuda.common.libraries import INTERPOSER
from vcuda.workload import SPIN_PTX

NOBODY = 65534
HOOKED = sorted(name for name in symbols(INTERPOSER)[0] if name.startswith("cu"))


@pytest.fixture(params=["cuda-12", "cuda-13"])
def libcuda(request, tool):
    return tool(f"{request.param}/cuda-compat/libcuda.so.1")


def test_the_hook_handed_out_belongs_to_the_export_that_the_driver_chose(node, libcuda):
    names = [
        *sorted({plain_name(name) for name in HOOKED}),
        "cuEventCreate",
        "cuMemAlloc_v2",
        "cuNo",
        "",
    ]
    ours, theirs = (
        guest.start(LD_LIBRARY_PATH=str(libcuda.parent)).run(look_up_all, names)
        for guest in (node.tenant(), node.unlimited())
    )
    assert node.processes[0].log.read_text() == ""
    hooked, handed_out = set(HOOKED), set()
    for key, (code, status, chosen) in theirs.items():
        if chosen and chosen[1] in hooked:
            handed_out.add(chosen[1])
            chosen = ("ours", chosen[1])
        assert (key, *ours[key]) == (key, code, status, chosen)
    exported = symbols(libcuda)[0]
    assert {name for name in exported if plain_name(name) in names[:-4]} - hooked <= {
        name
        for name in exported
        if name == plain_name(name) and name.startswith(("cuMemcpy", "cuMemset"))
    }
    assert len(handed_out) > 0.9 * len(hooked & exported)


def test_dlsym_gives_a_hook_only_for_what_the_driver_exports(node, libcuda):
    def look_up_each(_):
        library = ctypes.CDLL("libcuda.so.1")
        found = [name for name in HOOKED if hasattr(library, name)]
        return {name: owner(ctypes.cast(library[name], ctypes.c_void_p).value) for name in found}

    found = node.tenant().start(LD_LIBRARY_PATH=str(libcuda.parent)).run(look_up_each)
    assert found == {name: ("ours", name) for name in set(HOOKED) & symbols(libcuda)[0]}


def start_runtime(_, path, nvml=None):
    """The runtime's first result, and the driver calls that it then has in its own tables."""
    runtime = ctypes.CDLL(path)
    ctypes.CDLL("libcuda.so.1")
    if nvml:
        ctypes.CDLL(nvml).nvmlDeviceGetCount_v2(None)  # reads the quota while we still can
    if os.getuid() == 0:
        os.setuid(NOBODY)  # as root, cuInit would create /dev/nvidiactl
    result = runtime.cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))
    words = set()
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        regions = [line.split() for line in maps]
    for index, region in enumerate(regions):
        # Its data, and the zero-filled data after that.
        if region[1] == "rw-p" and any(
            "libcudart" in each[-1] for each in regions[index - 1 : index + 1]
        ):
            start, end = (int(part, 16) for part in region[0].split("-"))
            words |= set((ctypes.c_uint64 * ((end - start) // 8)).from_address(start))
    return result, {
        found for word in words if (found := owner(word)) and str(found[1]).startswith("cu")
    }


def test_nvidias_runtime_receives_the_hooks_and_reaches_the_same_cuinit(node, tool):
    wheel = distribution("nvidia-cuda-runtime")
    runtime = str(next(wheel.locate_file(f) for f in wheel.files if f.name == "libcudart.so.13"))
    directory = str(tool("cuda-13/cuda-compat"))
    result, calls = node.unlimited().start(LD_LIBRARY_PATH=directory).run(start_runtime, runtime)
    process = node.tenant().start(LD_LIBRARY_PATH=directory)
    expected = {("ours" if name in HOOKED else "theirs", name) for _, name in calls}
    assert process.run(start_runtime, runtime, str(node.simulator.nvml_library)) == (
        result,
        expected,
    )
    assert {("ours", "cuMemAlloc_v2"), ("ours", "cuLaunchKernel_ptsz")} <= expected
    assert process.log.read_text() == ""


def test_a_form_newer_than_the_library_passes_through_with_a_warning(node, tmp_path):
    driver = """
    int cuMemAlloc_v9(void) { return 9; }
    int cuGetProcAddress(const char *name, void **address) {
        *address = cuMemAlloc_v9;
        return !name;
    }
    """
    compile_c(tmp_path / "libcuda.so.1", driver, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")

    def ask(_):
        address = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuGetProcAddress(b"cuMemAlloc", ctypes.byref(address), 19000, 0)
        return owner(address.value)

    process = node.tenant().start(LD_LIBRARY_PATH=str(tmp_path))
    assert process.run(ask) == ("theirs", "cuMemAlloc_v9")
    assert "this form of cuMemAlloc (CUDA 19000) is unknown" in process.log.read_text()


@pytest.mark.parametrize("card", ["sm_75", "sm_90", "sm_120"])
def test_nvidias_compiler_keeps_the_loop_of_our_busy_kernel(tool, tmp_path, card):
    """The simulated card goes by a kernel's name, and would not notice an empty one."""
    (source := tmp_path / "spin.ptx").write_bytes(SPIN_PTX)
    binary, tools = tmp_path / "spin.cubin", tool("assembler/nvidia/cu13/bin")
    subprocess.run([tools / "ptxas", f"-arch={card}", source, "-o", binary], check=True)
    listing = subprocess.check_output([tools / "nvdisasm", binary], text=True)
    jump_back = r"^(\.L\w+):.*\bBAR\.SYNC.*\bU?P\d\b[^\n]*\(\1\)"
    assert re.search(jump_back, listing, re.MULTILINE | re.DOTALL), listing
