"""gpu-manager for tests without root: empty files stand for the device nodes that it makes."""

import os

from manager.main import main

if __name__ == "__main__":
    os.mknod = lambda path, _mode, _device: path.touch()
    main()
