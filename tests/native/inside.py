"""The other end of rig.Process."""

import os
import pickle
import sys
import traceback

from vcuda.host.cuda import Driver, Lookup
from vcuda.workload import Spinner


class Program:
    """Also a place for a test to keep things between calls."""

    def open(self, device=0, lookup=Lookup.DLSYM, per_thread=False, kernels=False):
        self.driver = Driver(lookup, per_thread=per_thread)
        self.context = self.driver.open_card(device)
        self.spinner = Spinner(self.driver) if kernels else None


def serve():
    program, answers = Program(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = (False, function(program, *arguments, **options))
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = (True, error)
        answers.write(pickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    serve()
