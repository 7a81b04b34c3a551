"""The library loads anywhere, leaves programs without CUDA alone, and fails closed."""

import re
import shutil
import subprocess

import pytest

from tests.native.checks import room_is
from tests.native.programs import compile_c, glibc_versions, symbols
from vcuda.common.libraries import INTERPOSER
from vcuda.common.sizes import GIB, MIB
from vcuda.host.cuda import CudaError, Lookup

NOT_PERMITTED = 800
PRELOADED = {"LD_PRELOAD": str(INTERPOSER)}

LOOKUPS = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
int cudnnCreate(void) { return 0; }
static void show(const char *how, const char *name, void *found) {
    Dl_info where = {.dli_fname = "/nowhere"};
    const char *error = dlerror();
    if (found)
        dladdr(found, &where);
    printf("%s %s %s %s\n", how, name, strrchr(where.dli_fname, '/'), error ? "error" : "fine");
}
void look_up(void) {
    const char *names[] = {"cudnnCreate", "curl_easy_init", "open", "cuInit", "nvmlInit", "cu", ""};
    void *self = dlopen(NULL, RTLD_NOW);
    for (int i = 0; i < 14; i++) {
        show("next", names[i / 2], dlsym(RTLD_NEXT, names[i / 2]));
        show("default", names[i / 2], dlsym(RTLD_DEFAULT, names[i / 2]));
        show("handle", names[i / 2], dlsym(self, names[i / 2]));
    }
}
"""


def output_of(*command, **environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout, done.stderr


def lookup_program(directory, **target):
    main = "void look_up(void); int main(void) { look_up(); }"
    first = compile_c(directory / "libfirst.so", LOOKUPS, "-shared", "-fPIC", **target)
    second = "int cudnnCreate(void) { return 1; }"
    second = compile_c(directory / "libsecond.so", second, "-shared", "-fPIC", **target)
    libraries = ("-Wl,--no-as-needed", first, second, f"-Wl,-rpath,{directory}")
    return compile_c(directory / "lookups", main, *libraries, **target)


def test_it_exports_only_hooks_and_needs_only_public_symbols_of_glibc_2_17():
    exported, imported = symbols(INTERPOSER)
    assert {name for name in exported if not re.match(r"cu[A-Z]|nvml[A-Z]", name)} == {"dlsym"}
    assert not {name for name in imported if re.match(r"cu[A-Z]|nvml|_dl_|__libc_", name)}
    assert max(glibc_versions(INTERPOSER)) <= (2, 17)


@pytest.mark.parametrize("libc", ["this glibc", "glibc 2.17"])
def test_dlsym_answers_as_it_would_without_the_library(tmp_path, tool, libc):
    command = [lookup_program(tmp_path)]
    if libc == "glibc 2.17":
        loader = tool("glibc-2.17/*/sysroot/lib64/ld-2.17.so")
        command = [loader, "--library-path", loader.parent, *command]
    plain = output_of(*command)
    assert "next cudnnCreate /libsecond.so fine" in plain[1]
    assert output_of(*command, **PRELOADED) == plain


def test_a_musl_program_runs_as_before(tmp_path, tool):
    loader = tool("musl/lib/*-linux-musl/libc.so")
    missing = symbols(INTERPOSER)[1] - symbols(loader)[0]
    assert missing == {"__register_atfork", "dladdr1"}  # which are weak
    # It uses nothing in which the two C libraries differ, so musl's loader can run it.
    source = '#include <dlfcn.h>\nint main(void) { return dlsym(RTLD_DEFAULT, "open") ? 7 : 1; }'
    program = compile_c(tmp_path / "program", source)
    assert output_of(loader, program, **PRELOADED) == (7, "", "")


def test_a_static_program_runs_as_before(tmp_path):
    source = "void _start(void) { __builtin_trap(); }"
    program = compile_c(tmp_path / "static", source, "-static", "-nostdlib", libc="none")
    assert output_of(program, **PRELOADED) == output_of(program)


def test_a_program_built_with_a_sanitizer_runs_as_before(tmp_path):
    """Its runtime calls dlsym before strcmp or dl_iterate_phdr, which it replaces, can be used."""
    (tmp_path / "program.c").write_text("int main(void) { return 7; }")
    flags = ("-fsanitize=thread", "-static-libtsan", "program.c", "-o", "program")
    subprocess.run(["gcc", *flags], cwd=tmp_path, check=True)
    command = (shutil.which("setarch"), "-R", tmp_path / "program")
    assert output_of(*command, **PRELOADED) == (7, "", "")


def test_a_shell_notices_nothing():
    script = "echo out; echo error >&2; cd /proc/$$; echo fd/*; set -- task/*; echo $#; exit 3"
    assert output_of("/bin/sh", "-c", script, **PRELOADED) == output_of("/bin/sh", "-c", script)


def test_a_cuda_program_hears_nothing_from_the_library(node):
    process = node.tenant(core=50).open(kernels=True)
    process.run(lambda program: program.spinner.launcher(1000)())
    assert not room_is(process, GIB)
    process.child.stdin.close()
    assert (process.child.wait(), process.log.read_text()) == (0, "")


def test_a_call_that_the_library_does_not_know_reaches_the_driver(node):
    for lookup in (Lookup.DLSYM, Lookup.SYMBOLS):
        process = node.tenant().open(lookup=lookup)
        assert process.run(lambda program: program.driver.function("vcudaSimCalls")()) > 0


@pytest.mark.parametrize("version", [2000, 10000, 11030, 12000, 13020])
def test_a_client_of_any_version_can_begin_with_cugetprocaddress(node, version):
    def allocate(_):
        import ctypes

        def find(look_up, name, version):
            address = ctypes.c_void_p()
            look_up(name, ctypes.byref(address), version, ctypes.c_uint64(0), None)
            return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)

        look_up = find(ctypes.CDLL("libcuda.so.1").cuGetProcAddress, b"cuGetProcAddress", 11030)
        look_up.argtypes = None
        calls = {}
        for name in ("cuInit", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuMemAlloc"):
            calls[name] = find(look_up, name.encode(), version)
            calls[name].argtypes = None
        context, address = ctypes.c_void_p(), ctypes.byref(ctypes.c_uint64())
        calls["cuInit"](0)
        calls["cuDevicePrimaryCtxRetain"](ctypes.byref(context), 0)
        calls["cuCtxSetCurrent"](context)
        return [calls["cuMemAlloc"](address, ctypes.c_uint64(512 * MIB)) for _ in range(2)]

    assert node.tenant().start().run(allocate) == [0, 2]


def spoil(data, at, value):
    return data[:at] + bytes([value]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        ("config/quota", None, "quota is missing"),
        ("config/quota", lambda data: b"", "quota is damaged"),
        ("config/quota", lambda data: data[:-1], "quota is damaged"),
        ("config/quota", lambda data: spoil(data, 36, 0x7F), "quota is damaged"),
        ("config/quota", lambda data: spoil(data, 4, 2), "quota is of a newer version"),
        ("shared/ledger", None, "ledger cannot be opened"),
        ("shared/ledger", lambda data: data[:100], "ledger is damaged"),
        ("shared/ledger", lambda data: spoil(data, 4, 2), "of another version"),
    ],
)
def test_a_missing_or_damaged_page_fails_cuinit_with_one_line(node, file, change, said):
    guest = node.tenant()
    path = guest.tenant.directory / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    process = guest.start()
    for _ in range(2):
        with pytest.raises(CudaError, match=f"cuInit returned CUDA error {NOT_PERMITTED}"):
            process.open()
    (line,) = process.log.read_text().splitlines()
    assert said in line
    assert "restart the pod" in line


def test_a_running_process_keeps_its_cap_when_its_directory_is_lost(node):
    guest = node.tenant()
    process = guest.open()
    guest.tenant.directory.rename(node.directory / "lost")
    assert room_is(process, GIB - 300 * MIB)
