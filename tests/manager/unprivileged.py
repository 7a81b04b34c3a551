"""gpu-manager for tests without root: empty files stand for the device nodes that it makes."""

import os

from manager import main

if __name__ == "__main__":
    os.mknod = lambda path, _mode, _device: path.touch()
    main.loaded_version = lambda: None  # nor may the host's own driver matter
    main.main()
