"""The helper's first steps. The library runs this file with its socket as standard input, and with its NCCL's path."""

import os
import signal
import sys

if __name__ == "__main__":
    if os.fork():
        os._exit(0)
    # Ctrl-C is for the program, whose end the helper notices. Nor may it hold the program's files open.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in map(int, os.listdir("/proc/self/fd")):
        os.closerange(max(3, number), number + 1)
    # The program may have found topocomm by a path of its own.
    sys.path.append(os.path.abspath(os.path.join(__file__, "../../../..")))
    from topocomm.integrations.nccl import helper

    helper.serve(nccl_path=sys.argv[1])
