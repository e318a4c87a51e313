import subprocess
import sys

PROFILED = """
import sys, threading
from atoll.core.threads import Stopped, interrupt

def wait():
    try:
        started.set()
        lock.acquire()
    except Stopped:
        print("stopped")

def main():
    sys.setprofile(lambda *_: None)
    (lambda: print("profiled"))()
    sys.setprofile(None)

started, lock = threading.Event(), threading.Lock()
lock.acquire()
sys.setswitchinterval(1000)  # so that the thread runs until it blocks
thread = threading.Thread(target=wait)
thread.start()
started.wait()
interrupt(thread.ident)
main()
lock.release()
thread.join()
"""


def test_an_interrupt_waits_for_a_blocked_thread_and_hangs_no_profiler_meanwhile():
    done = subprocess.run([sys.executable, "-c", PROFILED], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["profiled", "stopped"], done.stderr
